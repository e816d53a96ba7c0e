//! Sorting the writes of parallel calls into one series for each, where that changes no result.

use std::collections::HashMap;

use sandkeep_journal::CallNumber;
use sandkeep_types::RelPath;

use super::{Operation, Write};

/// Two writers that take turns at one path need a segment for each stint. Past this many, the rest of
/// their stints count as the run's own.
const MAX_SEGMENTS: usize = 64;

/// Writes of one writer, in order. They become one piece.
pub struct Segment {
    pub call: Option<CallNumber>,
    pub operations: Vec<Operation>,
}

/// The newest segment that wrote a path, and the newest that wrote it or anything beneath it.
#[derive(Clone, Copy, Default)]
struct Newest {
    at: usize,
    within: usize,
}

/// A write joins its writer's newest segment, unless a later one has written the same path, a
/// directory above it or something beneath it.
pub fn segments(writes: Vec<Write>) -> Vec<Segment> {
    if let Some(call) = writes.first().map(|first| first.call)
        && writes.iter().all(|write| write.call == call)
    {
        let operations = writes.into_iter().map(|write| write.operation).collect();
        return vec![Segment { call, operations }];
    }
    let mut segments: Vec<Segment> = Vec::new();
    let mut newest = HashMap::<Vec<u8>, Newest>::new();
    for Write { call, operation } in writes {
        let (paths, is_void) = match &operation {
            Operation::Stint(stint) => (vec![&stint.path], stint.is_void()),
            Operation::Uncovered(..) => (Vec::new(), false),
            Operation::Move(moved) => (vec![&moved.from, &moved.to], false),
        };
        let known = |path: &[u8]| newest.get(path).copied().unwrap_or_default();
        let floors = paths.iter().flat_map(|path| {
            above(path).map(|above| known(above).at).chain([known(path.as_bytes()).within])
        });
        let floor = floors.max().unwrap_or_default();
        let own = segments.iter().rposition(|segment| segment.call == call);
        let place = match own.filter(|own| *own >= floor) {
            _ if is_void && floor < segments.len() => floor,
            Some(own) => own,
            None if segments.len() > MAX_SEGMENTS => MAX_SEGMENTS,
            None => {
                let call = call.filter(|_| segments.len() < MAX_SEGMENTS);
                segments.push(Segment { call, operations: Vec::new() });
                segments.len() - 1
            }
        };
        for path in paths.into_iter().filter(|_| place > 0 && !is_void) {
            newest.insert(path.as_bytes().into(), Newest { at: place, within: place });
            for above in above(path) {
                let within = &mut newest.entry(above.into()).or_default().within;
                *within = place.max(*within);
            }
        }
        segments[place].operations.push(operation);
    }
    segments
}

/// The directories above `path`, the top included.
fn above(path: &RelPath) -> impl Iterator<Item = &[u8]> {
    let bytes = path.as_bytes();
    let ends = (0..bytes.len()).filter(|at| *at == 0 || bytes[*at] == b'/');
    ends.map(|end| &bytes[..end])
}
