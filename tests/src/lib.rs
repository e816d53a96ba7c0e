//! Fixtures for tests of the binaries.
