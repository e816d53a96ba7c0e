//! Random paths through random trees of links, against the kernel's own resolution.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;

use super::*;

fn random_path(random: &mut fastrand::Rng, starts: &[String]) -> String {
    let long = "n".repeat(256);
    let names = ["a", "b", "c", "a", "b", "c", ".", "..", "", "absent", &long];
    let names: Vec<_> = (0..random.usize(1..6)).map(|_| *random.choice(&names).unwrap()).collect();
    format!("{}{}", random.choice(starts).unwrap(), names.join("/"))
}

#[test]
fn every_path_ends_where_it_does_for_the_kernel() {
    let processes = super::super::caller::Processes::open().unwrap();
    let caller = Caller::new(&processes, rustix::thread::gettid().as_raw_pid() as u32);
    let seeds = if std::env::var_os("SANDKEEP_TEST_LONG").is_some() { 20_000 } else { 100 };
    let mut outcomes = std::collections::HashSet::new();
    for seed in 0..seeds {
        let (mut random, top) = (fastrand::Rng::with_seed(seed), tempfile::tempdir().unwrap());
        // So deep that no path climbs out, to where other tests make files.
        let base = top.path().join("1/2/3/4/5/6/7/8");
        fs::create_dir_all(&base).unwrap();
        let dir = File::open(&base).unwrap();
        let (fd, name) = (dir.as_raw_fd(), base.display());
        let starts = [
            "./".into(),
            "./".into(),
            format!("{name}/"),
            format!("/../..{name}/"),
            format!("/proc/self/fd/{fd}/"),
            format!("/proc/thread-self/root{name}/"),
        ];
        for _ in 0..12 {
            let names = (0..random.usize(1..4)).map(|_| *random.choice(&["a", "b", "c"]).unwrap());
            let path = base.join(names.collect::<Vec<_>>().join("/"));
            let _ = match random.u8(..4) {
                _ if !path
                    .parent()
                    .unwrap()
                    .canonicalize()
                    .is_ok_and(|it| it.starts_with(&base)) =>
                {
                    Ok(())
                }
                0 | 1 => fs::create_dir(path),
                2 => File::create_new(path).map(drop),
                _ => symlink(random_path(&mut random, &starts), path),
            };
        }
        for _ in 0..200 {
            let (path, follow) = (random_path(&mut random, &starts), random.bool());
            let flags = if follow { OFlags::PATH } else { OFlags::PATH | OFlags::NOFOLLOW };
            let identity = |found: Found| (found.stat.st_dev, found.stat.st_ino);
            let kernel = rustix::fs::openat(&dir, &path, flags, Mode::empty());
            let kernel = kernel.and_then(Found::of).map(identity);
            let at = At { from: fd, path: path.clone().into() };
            let ours = Walk::new(&caller).target(&at, follow).and_then(Target::into_found);
            assert_eq!(ours.map(identity), kernel, "seed {seed}: {path}, following: {follow}");
            outcomes.insert(kernel.err());
        }
    }
    for error in [Errno::NOENT, Errno::NOTDIR, Errno::LOOP, Errno::NAMETOOLONG] {
        assert!(outcomes.contains(&Some(error)) && outcomes.contains(&None), "{error}");
    }
}
