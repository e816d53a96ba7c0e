//! One stream: making it, and everything on it but reading in order.

use async_nats::HeaderMap;
use async_nats::header::{NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, NATS_MESSAGE_ID};
use async_nats::jetstream::message::StreamMessage;
use async_nats::jetstream::publish::PublishAck;
use async_nats::jetstream::stream::{
    Config, DiscardPolicy, PersistenceMode, RawMessage, RetentionPolicy, StorageType,
};
use async_nats::jetstream::{Error as Refusal, ErrorCode};

use sandkeep_bus::{Bytes, Expect, Filter, Record, Seq, Subject, check_size};
use sandkeep_types::{Error, Partition, Result};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use crate::StreamSettings;
use crate::api::{self, StreamInfo, Verdict};
use crate::connection::Connection;

pub(crate) struct Log {
    pub connection: Connection,
    pub stream: StreamSettings,
    pub partition: Partition,
}

impl Log {
    /// Makes the stream if it is missing, and checks it.
    pub async fn open(&self) -> Result<()> {
        let name = &self.stream.name;
        if name.contains('.') || Subject::new(name).is_err() {
            return Err(Error::usage(format!(
                "{name:?} cannot name a stream: use letters, digits, `_` and `-`"
            )));
        }
        let info = match self.call("STREAM.INFO", &json!({})).await? {
            Ok(info) => info,
            Err(refusal) if refusal.error_code() == ErrorCode::STREAM_NOT_FOUND => {
                self.create().await?
            }
            Err(refusal) => return Err(self.refused("open", refusal)),
        };
        self.check(&info.config)
    }

    /// The sequence in the log of the stream's message `number`.
    pub fn seq(&self, number: u64) -> Seq {
        Seq(self.partition.base() + number)
    }

    /// The reverse. It is 0 for a sequence before this partition's.
    pub fn number(&self, seq: Seq) -> u64 {
        seq.0.saturating_sub(self.partition.base())
    }

    async fn create(&self) -> Result<StreamInfo> {
        let replicas = self.stream.replicas.ok_or_else(|| {
            Error::unavailable(format!(
                "no service of Sandkeep's has used {} yet",
                self.connection.server
            ))
            .hint("start them, or check that this user is in their account")
        })?;
        let config = Config {
            num_replicas: replicas.into(),
            name: self.stream.name.clone(),
            subjects: vec![self.stream.subjects.to_string()],
            storage: StorageType::File,
            retention: RetentionPolicy::Limits,
            // When full, refuse new events rather than forget old ones.
            discard: DiscardPolicy::New,
            metadata: [(api::LOG_ID.to_owned(), random_id()?)].into(),
            ..Config::default()
        };
        match self.call("STREAM.CREATE", &json!(config)).await? {
            Ok(info) => Ok(info),
            // Another process was quicker.
            Err(refusal) if refusal.error_code() == ErrorCode::STREAM_NAME_EXIST => {
                self.info().await
            }
            Err(refusal) => Err(self.refused("create", refusal)),
        }
    }

    /// Refuses a stream of an operator's that would lose events.
    fn check(&self, config: &Config) -> Result<()> {
        let StreamSettings { name, subjects, .. } = &self.stream;
        let is_capped = config.max_messages > 0 || config.max_bytes > 0;
        let fault = if !config.subjects.iter().any(|listed| listed == subjects.as_str()) {
            format!("does not list the subjects {subjects}")
        } else if config.storage != StorageType::File {
            "is not stored in files".to_owned()
        } else if config.retention != RetentionPolicy::Limits
            || !config.max_age.is_zero()
            || config.max_messages_per_subject > 0
            || (is_capped && config.discard != DiscardPolicy::New)
        {
            "drops old events by itself".to_owned()
        } else if config.persist_mode == Some(PersistenceMode::Async) {
            "acknowledges an event before it is synced".to_owned()
        } else if config.duplicate_window < api::SHORTEST_DUPLICATE_WINDOW {
            format!("has a duplicate window under {:?}", api::SHORTEST_DUPLICATE_WINDOW)
        } else if let Some(wanted) =
            self.stream.replicas.filter(|wanted| usize::from(*wanted) > config.num_replicas)
        {
            format!(
                "has {} of the {wanted} replicas that SANDKEEP_NATS_REPLICAS asks for",
                config.num_replicas
            )
        } else if config.num_replicas > 1 {
            return self.connection.check_for_replicas();
        } else {
            return Ok(());
        };
        Err(Error::refused(format!("the stream {name} at {} {fault}", self.connection.server))
            .hint("change that stream, or use another account, where Sandkeep makes its own"))
    }

    pub async fn info(&self) -> Result<StreamInfo> {
        self.call("STREAM.INFO", &json!({})).await?.map_err(|it| self.refused("read", it))
    }

    pub async fn append(&self, subject: &Subject, payload: Bytes, expect: Expect) -> Result<Seq> {
        check_size("event", subject, &payload)?;
        if !self.stream.subjects.matches(subject) {
            let subjects = &self.stream.subjects;
            return Err(Error::usage(format!("the log takes only {subjects}, not {subject}")));
        }
        let id = random_id()?;
        let mut headers = HeaderMap::new();
        headers.insert(NATS_MESSAGE_ID, id.as_str());
        if let Some(seq) = expect.seq() {
            headers.insert(NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, self.number(seq).to_string());
        }
        match api::exchange(&self.connection, subject.as_str(), Some(headers), payload).await? {
            (Ok(PublishAck { sequence, .. }), _) => Ok(self.seq(sequence)),
            (Err(refusal), repeated)
                if refusal.error_code() == ErrorCode::STREAM_WRONG_LAST_SEQUENCE =>
            {
                // From 2.12 on the sequence is checked before the id, so what is in the way may be
                // our own first attempt.
                let after = expect.seq().unwrap_or_default().next();
                let next = if repeated {
                    self.next_message(&subject.clone().into(), after).await?
                } else {
                    None
                };
                let ours = next.filter(|stored| {
                    stored.headers.get(NATS_MESSAGE_ID).is_some_and(|it| it.as_str() == id)
                });
                ours.map(|stored| self.seq(stored.sequence)).ok_or_else(|| expect.conflict(subject))
            }
            (Err(refusal), _) => Err(self.refused("append to", refusal)),
        }
    }

    pub async fn last(&self, filter: &Filter) -> Result<Option<Record>> {
        self.get(&json!({ "last_by_subj": filter })).await?.map(|it| self.record(it)).transpose()
    }

    pub async fn next(&self, filter: &Filter, from: Seq) -> Result<Option<Record>> {
        self.next_message(filter, from).await?.map(|it| self.record(it)).transpose()
    }

    async fn next_message(&self, filter: &Filter, from: Seq) -> Result<Option<StreamMessage>> {
        self.get(&json!({ "next_by_subj": filter, "seq": self.number(from).max(1) })).await
    }

    fn record(&self, message: StreamMessage) -> Result<Record> {
        let subject = Subject::new(message.subject.as_str())?;
        Ok(Record { seq: self.seq(message.sequence), subject, payload: message.payload })
    }

    /// The leader answers this, unlike a direct get, so it is never stale.
    async fn get(&self, query: &Value) -> Result<Option<StreamMessage>> {
        #[derive(Deserialize)]
        struct Found {
            message: RawMessage,
        }

        match self.call("STREAM.MSG.GET", query).await? {
            Ok(Found { message }) => {
                let seq = message.sequence;
                message.try_into().map(Some).map_err(|cause| {
                    Error::damaged(format!("NATS sent event {seq} in a bad encoding: {cause}"))
                })
            }
            Err(refusal) if refusal.error_code() == ErrorCode::NO_MESSAGE_FOUND => Ok(None),
            Err(refusal) => Err(self.refused("read", refusal)),
        }
    }

    pub async fn delete(&self, seq: Seq) -> Result<()> {
        let seq = self.number(seq);
        if seq == 0 {
            return Ok(());
        }
        let body = json!({ "seq": seq, "no_erase": true });
        match self.call::<IgnoredAny>("STREAM.MSG.DELETE", &body).await? {
            // A missing event has the same code as a real failure, so look.
            Err(refusal) if self.get(&json!({ "seq": seq })).await?.is_some() => {
                Err(self.refused("delete from", refusal))
            }
            _ => Ok(()),
        }
    }

    pub async fn call<T: DeserializeOwned>(&self, verb: &str, body: &Value) -> Result<Verdict<T>> {
        api::call(&self.connection, &format!("{verb}.{}", self.stream.name), body).await
    }

    pub fn refused(&self, verb: &str, refusal: Refusal) -> Error {
        api::refused(&self.connection, &format!("{verb} the stream {}", self.stream.name), refusal)
    }
}

pub(crate) fn random_id() -> Result<String> {
    let mut id = [0; 16];
    getrandom::fill(&mut id)
        .map_err(|cause| Error::failed(format!("cannot get random bytes: {cause}")))?;
    Ok(hex::encode(id))
}
