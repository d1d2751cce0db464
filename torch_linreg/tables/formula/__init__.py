"""Turn a formula into variables and their products. No part of one is ever run as Python."""
