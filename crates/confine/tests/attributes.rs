//! Carrying a file's attributes to another.
#![cfg(test)]

use std::os::fd::AsFd;

use rustix::fs::{XattrFlags, fgetxattr, fsetxattr, fstat};
use sandkeep_confine::{read_attributes, write_attributes};

#[test]
fn a_long_list_of_attributes_replaces_all_that_a_file_had() {
    let [from, to] = [(); 2].map(|()| tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    let names = Vec::from_iter((0..20).map(|number| format!("user.a-rather-long-name-{number}")));
    for name in &names {
        fsetxattr(&from, name, name.as_bytes(), XattrFlags::empty()).unwrap();
    }
    fsetxattr(&to, "user.old", b"", XattrFlags::empty()).unwrap();

    let attributes = read_attributes(from.as_fd(), &fstat(&from).unwrap()).unwrap();
    write_attributes(to.as_fd(), 0o640, &attributes).unwrap();
    let mut value = [0; 64];
    for name in &names {
        let length = fgetxattr(&to, name, &mut value).unwrap();
        assert_eq!(&value[..length], name.as_bytes());
    }
    assert_eq!(fgetxattr(&to, "user.old", &mut value), Err(rustix::io::Errno::NODATA));
    assert_eq!(fstat(&to).unwrap().st_mode & 0o777, 0o640);
}
