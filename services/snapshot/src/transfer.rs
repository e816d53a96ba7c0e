//! Moving objects through the cluster's object store, and keeping pushed ones there.
//!
//! A node deletes only parcels of its own or of a forgotten node, and a push builds only on its own. So
//! nothing that one node does can take an object from another's snapshots.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use sandkeep_bus::{BlobStore, Expect};
use sandkeep_protocol::event::{Data, Event};
use sandkeep_protocol::node::{NodeChanged, NodeState};
use sandkeep_protocol::transfer::{
    Dispatch, Missing, Parcels, PushObjects, Receive, SnapshotPushed, WantedObjects,
};
use sandkeep_protocol::{Doing, Progress, subject};
use sandkeep_rpc::Link;
use sandkeep_service::{Projection, blocking, fold_log};

use sandkeep_tree::{Class, ObjectSource, Sink, Survey, write_dir};
use sandkeep_types::{Digest, Error, ErrorKind, NodeName, ParcelId, Result, SandboxId, Version};
use serde::{Deserialize, Serialize};

use crate::{Snapshots, parcel};

const DIGESTS_PER_MESSAGE: usize = 10_000;

/// What is in each parcel that this node keeps, once it has been needed.
#[derive(Default)]
pub struct Contents {
    parcels: Option<HashMap<ParcelId, Vec<Digest>>>,
    /// The newest change of this node's state. Others may have deleted parcels while it was forgotten.
    as_of: Option<u64>,
}

/// The parcels of each pushed snapshot that has not been pruned.
#[derive(Default)]
pub struct Pushed(pub HashMap<Version, Parcels>);

#[derive(Serialize, Deserialize)]
pub enum Fact {
    Pushed(Version, Parcels),
    Pruned(Vec<Version>),
}

impl Projection for Pushed {
    const NAME: &'static str = "pushed-1";
    const TYPES: &'static [&'static str] = &["snapshot.pushed", "snapshot.pruned"];
    type Fact = Fact;

    fn fact(Event { header, data, .. }: Event) -> Option<(SandboxId, Fact)> {
        let fact = match data {
            Data::SnapshotPushed(pushed) => Fact::Pushed(pushed.version, pushed.parcels),
            Data::SnapshotPruned(pruned) => Fact::Pruned(pruned.versions),
            _ => return None,
        };
        Some((header.sandbox_id, fact))
    }

    fn apply(&mut self, _: u64, fact: Fact) {
        match fact {
            Fact::Pushed(version, parcels) => drop(self.0.insert(version, parcels)),
            Fact::Pruned(versions) => versions.iter().for_each(|one| drop(self.0.remove(one))),
        }
    }
}

fn blob_store(link: &Link) -> Result<&dyn BlobStore> {
    link.bus().blob_store().ok_or_else(|| {
        Error::refused("only a cluster has an object store").hint("SANDKEEP_NATS_URL selects one")
    })
}

/// The parcels that a snapshot needs, each with the node that made it, from the log itself.
async fn kept(link: &Link) -> Result<BTreeSet<(NodeName, ParcelId)>> {
    let all = fold_log::<Pushed>(link, subject::ALL_SNAPSHOT_EVENTS).await?.into_values();
    let each = |Parcels { node, ids }| ids.into_iter().map(move |id| (node.clone(), id));
    Ok(all.flat_map(|one| one.0.into_values()).flat_map(each).collect())
}

impl Snapshots {
    pub fn missing(&self, _: &Link, call: Missing) -> Result<WantedObjects> {
        let store = self.store.read();
        let survey = Survey::of(&*store, &call.trees)?;
        let mut digests: Vec<_> = survey.missing_listings().collect();
        let are_listings = !digests.is_empty();
        if !are_listings {
            digests.extend(survey.contents.into_iter().filter(|digest| !store.contains(digest)));
        }
        digests.truncate(DIGESTS_PER_MESSAGE);
        Ok(WantedObjects { are_listings, digests })
    }

    pub async fn dispatch(self: Arc<Self>, link: Link, call: Dispatch) -> Result<Parcels> {
        let class = if call.wanted.are_listings { Class::Listing } else { Class::Content };
        let (sent, _) = self.send(&link, class, call.wanted.digests).await?;
        Ok(Parcels { node: link.node().clone(), ids: sent.into_iter().map(|(id, _)| id).collect() })
    }

    /// Returns the new parcels, and their size.
    async fn send(
        self: &Arc<Self>,
        link: &Link,
        class: Class,
        digests: Vec<Digest>,
    ) -> Result<(Vec<(ParcelId, Vec<Digest>)>, u64)> {
        let (blob_store, digests) = (blob_store(link)?, Arc::new(digests));
        let (mut sent, mut done, mut bytes) = (Vec::new(), 0, 0);
        while done < digests.len() {
            let (snapshots, all) = (Arc::clone(self), Arc::clone(&digests));
            let packing = blocking(move || {
                let (store, mut objects, mut size) = (snapshots.store.read(), Vec::new(), 0);
                while let Some(digest) =
                    all.get(done + objects.len()).filter(|_| size < parcel::FULL)
                {
                    let object = store.get(digest)?;
                    size += object.len() + 4;
                    objects.push(object);
                }
                Ok((objects.len(), parcel::pack(class, &objects)?))
            });
            let ((count, packed), id) = (packing.await?, ParcelId::random()?);
            let (inside, [name, index]) =
                (&digests[done..done + count], parcel::names(link.node(), id));
            (done, bytes) = (done + count, bytes + packed.len() as u64);
            blob_store.put(&name, packed.into()).await?;
            blob_store.put(&index, parcel::index(inside).into()).await?;
            sent.push((id, inside.to_vec()));
            link.report(Progress { doing: Doing::Working, items: done as u64, bytes });
        }
        Ok((sent, bytes))
    }

    pub async fn receive(self: Arc<Self>, link: Link, call: Receive) -> Result<u64> {
        let (blob_store, mut bytes) = (blob_store(&link)?, 0);
        let wanted: Arc<HashSet<_>> = Arc::new(call.wanted.digests.into_iter().collect());
        for id in call.parcels.ids {
            let [name, index] = parcel::names(&call.parcels.node, id);
            if parcel::read_index(&blob_store.get(&index).await?)?
                .iter()
                .any(|one| wanted.contains(one))
            {
                let (packed, snapshots, wanted) =
                    (blob_store.get(&name).await?, Arc::clone(&self), Arc::clone(&wanted));
                bytes += packed.len() as u64;
                let storing = blocking(move || {
                    let store = snapshots.store.read();
                    let batch = store.batch();
                    // A reader does without this one, so nobody asks for it.
                    write_dir(&batch, 0, &[])?;
                    // Listings that are not wanted yet are most likely those that are asked for next.
                    parcel::unpack(&packed, |class, object| match class {
                        Class::Content if !wanted.contains(&Digest::of(object)) => Ok(()),
                        _ => batch.put(class, object).map(drop),
                    })?;
                    batch.commit()
                });
                storing.await?;
                link.report(Progress { doing: Doing::Working, items: 0, bytes });
            }
            if call.discard {
                blob_store.delete(&name).await?;
                blob_store.delete(&index).await?;
            }
        }
        Ok(bytes)
    }

    pub async fn push(self: Arc<Self>, link: Link, call: PushObjects) -> Result<SnapshotPushed> {
        let (blob_store, mut contents) = (blob_store(&link)?, self.pushed.lock().await);
        let as_of = link.last(NodeChanged::subject(link.node())).await?.0.map(|event| event.seq);
        if contents.parcels.is_none() || contents.as_of != as_of {
            let mut all = HashMap::new();
            for (_, id) in kept(&link).await?.into_iter().filter(|(node, _)| node == link.node()) {
                let [_, index] = parcel::names(link.node(), id);
                match blob_store.get(&index).await {
                    // What it held is sent again.
                    Err(error) if error.kind == ErrorKind::NotFound => {}
                    index => drop(all.insert(id, parcel::read_index(&index?)?)),
                }
            }
            *contents = Contents { parcels: Some(all), as_of };
        }
        let all = contents.parcels.get_or_insert_default();
        let (snapshots, trees) =
            (Arc::clone(&self), call.snapshot.trees().chain(call.image).collect::<Vec<_>>());
        let needed = blocking(move || {
            let store = snapshots.store.read();
            let Survey { listings, contents } = Survey::of(&*store, &trees)?;
            // The new event would list too few parcels, and a prune would then delete the rest.
            if listings.iter().any(|(_, is_there)| !is_there) {
                return Err(Error::damaged("this node no longer has all of that snapshot")
                    .hint("if it was pushed before, `snapshot restore` brings it back"));
            }
            let listings = listings.into_iter().map(|(digest, _)| digest);
            Ok([(Class::Listing, listings.collect::<Vec<_>>()), (Class::Content, contents)])
        });
        let (mut ids, mut sent_bytes) = (BTreeSet::new(), 0);
        for (class, mut digests) in needed.await? {
            let mut lacking: HashSet<_> = digests.iter().copied().collect();
            for (id, inside) in &*all {
                if inside.iter().filter(|digest| lacking.remove(digest)).count() > 0 {
                    ids.insert(*id);
                }
            }
            digests.retain(|digest| lacking.contains(digest));
            let (sent, bytes) = self.send(&link, class, digests).await?;
            ids.extend(sent.iter().map(|(id, _)| *id));
            all.extend(sent);
            sent_bytes += bytes;
        }
        let parcels = Parcels { node: link.node().clone(), ids: ids.into_iter().collect() };
        let pushed = SnapshotPushed {
            version: call.snapshot.version,
            image: call.image,
            parcels,
            sent_bytes,
        };
        link.append(&call.sandbox, &pushed, Expect::Any).await.map(|_| pushed)
    }

    /// Also those of a move that was cut short. One that is under way fails, and can be tried again.
    pub async fn collect_parcels(&self, link: &Link) -> Result<()> {
        let Some(blob_store) = link.bus().blob_store() else { return Ok(()) };
        let mut contents = self.pushed.lock().await;
        contents.parcels = None;
        let names = blob_store.names().await?;
        let parcels = || names.iter().filter_map(|name| Some((name, parcel::named(name)?)));
        // Read after the names, so none of those is of a push that such a node is still making.
        let mut ours = BTreeSet::from([link.node().clone()]);
        for node in BTreeSet::from_iter(parcels().map(|(_, (node, _))| node)) {
            let (newest, _) = link.last(NodeChanged::subject(&node)).await?;
            ours.extend((NodeState::after(newest) == NodeState::Forgotten).then_some(node));
        }
        let kept = kept(link).await?;
        for (name, parcel) in parcels() {
            if ours.contains(&parcel.0) && !kept.contains(&parcel) {
                blob_store.delete(name).await?;
            }
        }
        Ok(())
    }
}
