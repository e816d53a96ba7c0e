//! The form of objects in the cluster's object store. `docs/formats.md` describes it.

use sandkeep_tree::Class;
use sandkeep_types::{Digest, Error, IoContext, NodeName, ParcelId, Result};

const FORMAT: u8 = 1;
/// A parcel is closed once its objects pass this.
pub const FULL: usize = 8 << 20;
const MAX_UNPACKED: usize = 4 * FULL;

/// The names of a parcel and of its index.
pub fn names(node: &NodeName, id: ParcelId) -> [String; 2] {
    [format!("{node}/{id}"), format!("{node}/{id}.index")]
}

/// The node and the id in either of those names.
pub fn named(name: &str) -> Option<(NodeName, ParcelId)> {
    let (node, id) = name.split_once('/')?;
    Some((node.parse().ok()?, id.trim_end_matches(".index").parse().ok()?))
}

pub fn pack(class: Class, objects: &[Vec<u8>]) -> Result<Vec<u8>> {
    let mut plain = Vec::new();
    for object in objects {
        plain.extend((object.len() as u32).to_le_bytes());
        plain.extend(object);
    }
    let packed = zstd::bulk::compress(&plain, 3).cannot(|| "compress a parcel")?;
    Ok([&[FORMAT, u8::from(matches!(class, Class::Listing))], &packed[..]].concat())
}

pub fn unpack(parcel: &[u8], mut take: impl FnMut(Class, &[u8]) -> Result<()>) -> Result<()> {
    let (class, packed) = match body(parcel)? {
        [0, packed @ ..] => (Class::Content, packed),
        [1, packed @ ..] => (Class::Listing, packed),
        _ => return Err(damaged()),
    };
    let plain = zstd::bulk::decompress(packed, MAX_UNPACKED).map_err(|_| damaged())?;
    let mut rest = &plain[..];
    while let Some((length, after)) = rest.split_first_chunk() {
        let object;
        (object, rest) =
            after.split_at_checked(u32::from_le_bytes(*length) as usize).ok_or_else(damaged)?;
        take(class, object)?;
    }
    Ok(())
}

pub fn index(digests: &[Digest]) -> Vec<u8> {
    [FORMAT].into_iter().chain(digests.iter().flat_map(|digest| digest.0)).collect()
}

pub fn read_index(index: &[u8]) -> Result<Vec<Digest>> {
    Ok(body(index)?.as_chunks().0.iter().copied().map(Digest).collect())
}

fn body(blob: &[u8]) -> Result<&[u8]> {
    match blob {
        [FORMAT, body @ ..] => Ok(body),
        [] | [0, ..] => Err(damaged()),
        _ => Err(Error::refused("a newer Sandkeep packed that snapshot").hint("upgrade this node")),
    }
}

fn damaged() -> Error {
    Error::damaged("a parcel in the cluster's object store cannot be read")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parcel_gives_back_its_objects_and_a_cut_one_is_an_error() {
        let objects = vec![b"one".to_vec(), Vec::new(), vec![7; 70_000]];
        let (parcel, mut found) = (pack(Class::Content, &objects).unwrap(), Vec::new());
        let mut take = |_, object: &[u8]| {
            found.push(object.to_vec());
            Ok(())
        };
        unpack(&parcel, &mut take).unwrap();
        for length in (0..parcel.len()).filter(|length| *length != 2) {
            assert!(unpack(&parcel[..length], &mut take).is_err(), "{length}");
        }
        assert_eq!(found, objects);
    }
}
