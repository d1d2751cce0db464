"""From a formula to variables and their products. No part of one is ever run as Python."""
