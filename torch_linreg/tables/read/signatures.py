"""What kind of file it is, by its first bytes."""

import re

LENGTH = 32  # bytes that are looked at
COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh\d1AY&SY",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "lz4": rb"\x04\x22\x4d\x18",
}
FORMATS = {
    "parquet": rb"PAR1",
    "feather": rb"ARROW1\0\0",
    "arrow stream": rb"\xff\xff\xff\xff",
    "workbook": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
}
SAVE = "Save it as CSV or Parquet"
FOREIGN = {
    rb"<stata_dta>|[\x66-\x73][\x01\x02]\x01": f"a Stata file. {SAVE}; pandas.read_stata opens it",
    rb"\$FL[23]": f"an SPSS file. {SAVE}; pandas.read_spss opens it",
    rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}": f"a SAS file. {SAVE}; pandas.read_sas opens it",
    rb"RD[AX][23]\n|X\n\0\0\0": f"an R data file. {SAVE}, as with write.csv",
    rb"SQLite format 3\0": f"an SQLite database. {SAVE}, one table at a time",
    rb"\x89HDF\r\n": f"an HDF5 file. {SAVE}",
    rb"FEA1.{0,8}\0": f"in the first version of Feather. {SAVE}, or as Feather with a later Arrow",
    rb"\xfd7zXZ\0|7z\xbc\xaf": "compressed with xz or 7-Zip. Unpack it first",
}


def kind_of(start: bytes) -> str:
    """A key of COMPRESSIONS or FORMATS, or else "text"."""
    known = COMPRESSIONS | FORMATS
    return next((kind for kind, magic in known.items() if re.match(magic, start)), "text")


def foreign(start: bytes) -> str | None:
    """What the file is and what to do with it, if it is of a kind that is known and not read."""
    return next((what for magic, what in FOREIGN.items() if re.match(magic, start, re.S)), None)
