//! A man page for one command.

use std::path::Path;
use std::{fs, io};

use clap::Command;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use crate::{examples, is_listed};

pub fn write(command: &Command, directory: &Path) -> io::Result<()> {
    // `help` has no page to refer to, and the generator would run the examples' lines together.
    let trimmed = command.clone().after_help(None).mut_subcommands(|one| {
        let is_hidden = !is_listed(&one);
        one.hide(is_hidden)
    });
    let man = Man::new(trimmed).source(concat!("Sandkeep ", env!("CARGO_PKG_VERSION")));
    let mut page = Vec::new();
    man.render(&mut page)?;

    let (heading, lines) = examples(command);
    let mut roff = Roff::new();
    roff.control("SH", ["EXAMPLES"]);
    if let Some((_, purpose)) = heading.split_once(", ") {
        roff.text([roman(format!("For instance, {purpose}:"))]).control("PP", []);
    }
    roff.control("nf", []);
    for line in lines {
        roff.text([roman(line)]);
    }
    roff.control("fi", []).to_writer(&mut page)?;
    fs::write(directory.join(man.get_filename()), page)
}
