use sandkeep_types::Result;

/// One state of a git directory. Paths are relative to it, and no link is followed.
pub trait Files {
    /// Up to `length` bytes from `offset` on, or `None` if `path` is no regular file.
    fn read(&self, path: &[u8], offset: u64, length: usize) -> Result<Option<Vec<u8>>>;

    /// The names in a directory; none if `path` is not one.
    fn list(&self, path: &[u8]) -> Result<Vec<Vec<u8>>>;
}
