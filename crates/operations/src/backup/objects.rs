//! Moving objects between a backup and a node's store.

use std::collections::HashSet;

use std::time::Duration;

use futures_util::future::join_all;
use sandkeep_client::Client;
use sandkeep_protocol::Dir;
use sandkeep_protocol::backup::{KeepObjects, OBJECT_BYTES, ObjectPart, ReadObjects, WriteObjects};
use sandkeep_store::Store;
use sandkeep_tree::{Class, ObjectSource, Sink, Survey, write_dir};
use sandkeep_types::{Digest, Error, Result, StreamId};

const RENEW_EVERY: Duration = Duration::from_secs(10);
const OBJECTS_PER_MESSAGE: usize = 2000;
/// What has been fetched is made durable at least this often, so a new attempt need not fetch it again.
const COMMIT_BYTES: u64 = 256 << 20;

/// No object leaves the stores of `nodes` during `work`.
pub async fn keeping<T>(
    nodes: &[Client],
    work: impl AsyncFnOnce(StreamId) -> Result<T>,
) -> Result<T> {
    let holder = StreamId::random()?;
    let tell = async |releases| {
        join_all(nodes.iter().map(|node| node.call(KeepObjects { holder, releases }))).await
    };
    let renew = async {
        loop {
            tokio::time::sleep(RENEW_EVERY).await;
            tell(false).await;
        }
    };
    let done = match tell(false).await.into_iter().collect::<Result<()>>() {
        Ok(()) => tokio::select! { done = work(holder) => done, never = renew => never },
        Err(error) => Err(error),
    };
    tell(true).await;
    done
}

/// Gets what `store` lacks of `trees`. Returns the objects that the node does not have.
pub async fn fetch(node: &Client, store: &Store, trees: &[Dir]) -> Result<HashSet<Digest>> {
    let mut lost = HashSet::new();
    let batch = store.batch();
    write_dir(&batch, 0, &[]).and_then(|_| batch.commit())?;
    loop {
        let mut survey = Survey::of(store, trees)?;
        let listings: Vec<_> =
            survey.missing_listings().filter(|digest| !lost.contains(digest)).collect();
        if listings.is_empty() {
            survey.contents.retain(|digest| !store.contains(digest));
            return fetch_these(node, store, Class::Content, &survey.contents, &mut lost)
                .await
                .map(|()| lost);
        }
        fetch_these(node, store, Class::Listing, &listings, &mut lost).await?;
    }
}

async fn fetch_these(
    node: &Client,
    store: &Store,
    class: Class,
    mut digests: &[Digest],
    lost: &mut HashSet<Digest>,
) -> Result<()> {
    let (mut batch, mut object) = (store.batch(), Vec::new());
    while !digests.is_empty() {
        let some = digests[..digests.len().min(OBJECTS_PER_MESSAGE)].to_vec();
        let parts = node.call(ReadObjects { digests: some, offset: object.len() as u64 }).await?;
        for ObjectPart { bytes, has_more } in parts {
            object.extend(bytes.iter().flatten());
            let Some((digest, rest)) = digests.split_first().filter(|_| !has_more) else { break };
            let whole = std::mem::take(&mut object);
            if bytes.is_none() {
                lost.insert(*digest);
            } else if batch.put(class, &whole)? != *digest {
                return Err(Error::damaged(format!("the object {digest} was changed on its way"))
                    .hint("try again"));
            }
            digests = rest;
        }
        if batch.size() > COMMIT_BYTES {
            std::mem::replace(&mut batch, store.batch()).commit()?;
        }
    }
    batch.commit()
}

/// Gives a node all that `store` has of `trees`.
pub async fn send(node: &Client, holder: StreamId, store: &Store, trees: &[Dir]) -> Result<()> {
    let Survey { listings, contents } = Survey::of(store, trees)?;
    let listings = listings.into_iter().map(|(digest, _)| digest).collect();
    for (are_listings, digests) in [(true, listings), (false, contents)] {
        let (mut parts, mut size) = (Vec::new(), 0);
        for digest in digests.iter().filter(|digest| store.contains(digest)) {
            let object = store.get(digest)?;
            let mut rest = &object[..];
            loop {
                let now;
                (now, rest) = rest.split_at(rest.len().min(OBJECT_BYTES - size));
                parts.push(ObjectPart {
                    bytes: Some(now.to_vec().into()),
                    has_more: !rest.is_empty(),
                });
                size += now.len();
                if size == OBJECT_BYTES || parts.len() == OBJECTS_PER_MESSAGE {
                    node.call(WriteObjects {
                        holder,
                        are_listings,
                        parts: std::mem::take(&mut parts),
                    })
                    .await?;
                    size = 0;
                }
                if rest.is_empty() {
                    break;
                }
            }
        }
        node.call(WriteObjects { holder, are_listings, parts }).await?;
    }
    Ok(())
}
