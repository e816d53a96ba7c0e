//! What of a change a person can pass over, and what they should look at first.

use sandkeep_protect::Concern;
use sandkeep_timeline::Scope;
use sandkeep_tree::{Dir, PathSet};
use sandkeep_types::RelPath;

use crate::snapshot::DiffPage;
use crate::{calls, messages};

messages! {
    /// As [`crate::snapshot::DiffTrees`], but what git ignores in the tree `rules` is only counted.
    DiffFolded {
        trees: [Dir; 2],
        paths: PathSet,
        after: Option<RelPath>,
        contents: bool,
        scope: Scope,
        rules: Dir,
        /// After so many outside git directories, the others are only counted too.
        limit: Option<u64>,
    }
    FoldedPage { page: DiffPage, ignored: Vec<Ignored>, unlisted: u64 }

    /// The ignored changes in one directory.
    #[derive(PartialEq, Eq)]
    Ignored {
        /// The directory; or the file, if there is one change and the directory is not ignored itself.
        path: RelPath,
        is_directory: bool,
        added: u64,
        modified: u64,
        deleted: u64,
    }

    ReviewTrees { trees: [Dir; 2], paths: PathSet, scope: Scope, rules: Dir }
    /// Each list has the first of its kind.
    #[derive(Default)]
    Review {
        /// Changed paths outside git directories, ignored ones too, and within them.
        files: u64,
        git_files: u64,
        ignored_files: u64,
        ignored: Vec<Ignored>,
        concerns: Vec<(Concern, RelPath)>,
    }
}

impl Review {
    pub const MAX_OF_A_CONCERN: usize = 1000;
    /// Of all the paths in `concerns`. With the rest of the reply, this fits in a message.
    pub const MAX_CONCERN_BYTES: usize = 256 << 10;

    /// Whether either limit may have left out a path of this kind.
    pub fn may_omit(&self, concern: Concern) -> bool {
        let bytes: usize = self.concerns.iter().map(|(_, path)| path.as_bytes().len()).sum();
        let listed = self.concerns.iter().filter(|(kind, _)| *kind == concern).count();
        // No path takes half of the bytes.
        listed >= Self::MAX_OF_A_CONCERN || bytes > Self::MAX_CONCERN_BYTES / 2
    }
}

impl Ignored {
    pub fn count(&self) -> u64 {
        self.added + self.modified + self.deleted
    }
}

calls! { Snapshot:
    DiffFolded = "diff_folded" -> FoldedPage;
    ReviewTrees = "review" -> Review;
}
