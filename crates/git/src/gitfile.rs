/// The git directory that a `.git` file points to, as written: absolute, or relative to the
/// directory that holds the file.
pub fn gitfile_target(content: &[u8]) -> Option<&[u8]> {
    let mut target = content.strip_prefix(b"gitdir: ")?;
    while let [rest @ .., b'\n' | b'\r'] = target {
        target = rest;
    }
    // Git reads the path as a C string.
    target.split(|byte| *byte == 0).next().filter(|target| !target.is_empty())
}

#[cfg(test)]
mod tests {
    use super::gitfile_target;

    #[test]
    fn only_line_ends_are_trimmed_from_the_target() {
        assert_eq!(gitfile_target(b"gitdir: ../a b \r\n\n"), Some(&b"../a b "[..]));
        assert_eq!(gitfile_target(b"gitdir: a\nb"), Some(&b"a\nb"[..]));
        assert_eq!(gitfile_target(b"gitdir: a\0/../b\n"), Some(&b"a"[..]));
    }

    #[test]
    fn a_file_that_git_would_refuse_has_no_target() {
        for bad in ["", "gitdir: \n", "gitdir:a", " gitdir: a", "GITDIR: a"] {
            assert_eq!(gitfile_target(bad.as_bytes()), None, "{bad:?}");
        }
    }
}
