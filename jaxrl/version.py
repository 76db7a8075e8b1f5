"""jaxrl's version. A checkout that was never installed has no metadata to read it from."""

VERSION = "0.2.0"
