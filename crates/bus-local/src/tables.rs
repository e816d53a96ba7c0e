//! The stored format of the log, and the transactions on it.

use std::ops::Bound;

use redb::{
    Database, Error, ReadOnlyTable, ReadTransaction, ReadableDatabase, ReadableTable,
    TableDefinition, WriteTransaction,
};
use sandkeep_bus::{Bytes, Expect, Filter, Record, Seq, Subject};

pub(crate) const FORMAT: u64 = 1;

/// Holds `format`, which every future format must keep, and `head`, the last sequence given out.
const NUMBERS: TableDefinition<&str, u64> = TableDefinition::new("numbers");
/// Holds `id`.
const TEXTS: TableDefinition<&str, &str> = TableDefinition::new("texts");
const EVENTS: TableDefinition<u64, (&str, &[u8])> = TableDefinition::new("events");
const BY_SUBJECT: TableDefinition<(&str, u64), ()> = TableDefinition::new("by_subject");

/// A page is full at either of these.
const PAGE_EVENTS: usize = 512;
const PAGE_BYTES: usize = 256 << 10;
/// The most subjects whose events are merged from the index. A filter that matches more is likely
/// to match much of the log, and reading that in order is then cheaper.
const MERGED_SUBJECTS: usize = 64;

type Result<T> = std::result::Result<T, Error>;

pub(crate) fn initialise(database: &Database, id: &str) -> Result<()> {
    let transaction = database.begin_write()?;
    transaction.open_table(NUMBERS)?.insert("format", FORMAT)?;
    transaction.open_table(NUMBERS)?.insert("head", 0)?;
    transaction.open_table(TEXTS)?.insert("id", id)?;
    transaction.open_table(EVENTS)?;
    transaction.open_table(BY_SUBJECT)?;
    Ok(transaction.commit()?)
}

/// The new event's sequence, or `None` if `expect` does not hold.
pub(crate) fn append(
    transaction: &WriteTransaction,
    subject: &Subject,
    payload: &[u8],
    expect: Expect,
) -> Result<Option<Seq>> {
    if let Some(expected) = expect.seq()
        && newest(&transaction.open_table(BY_SUBJECT)?, subject)?.unwrap_or(0) != expected.0
    {
        return Ok(None);
    }
    let seq = Seq(number(&transaction.open_table(NUMBERS)?, "head")?).next();
    put(transaction, seq, subject, payload).map(|()| Some(seq))
}

/// `seq` becomes the head.
pub(crate) fn put(
    transaction: &WriteTransaction,
    seq: Seq,
    subject: &Subject,
    payload: &[u8],
) -> Result<()> {
    transaction.open_table(NUMBERS)?.insert("head", seq.0)?;
    transaction.open_table(BY_SUBJECT)?.insert((subject.as_str(), seq.0), ())?;
    transaction.open_table(EVENTS)?.insert(seq.0, (subject.as_str(), payload))?;
    Ok(())
}

pub(crate) fn delete(transaction: &WriteTransaction, seqs: &[Seq]) -> Result<()> {
    let mut events = transaction.open_table(EVENTS)?;
    let mut index = transaction.open_table(BY_SUBJECT)?;
    for seq in seqs {
        if let Some(event) = events.remove(seq.0)? {
            index.remove((event.value().0, seq.0))?;
        }
    }
    Ok(())
}

/// The log at one moment.
pub(crate) struct View(ReadTransaction);

impl View {
    pub fn of(database: &Database) -> Result<Self> {
        Ok(Self(database.begin_read()?))
    }

    pub fn format(&self) -> Result<u64> {
        number(&self.0.open_table(NUMBERS)?, "format")
    }

    pub fn head(&self) -> Result<Seq> {
        number(&self.0.open_table(NUMBERS)?, "head").map(Seq)
    }

    pub fn id(&self) -> Result<String> {
        let texts = self.0.open_table(TEXTS)?;
        Ok(texts.get("id")?.ok_or_else(|| lacks("its id"))?.value().to_owned())
    }

    pub fn count(&self) -> Result<u64> {
        Ok(redb::ReadableTableMetadata::len(&self.0.open_table(EVENTS)?)?)
    }

    /// The first of the events that follow `seq`.
    pub fn after(&self, seq: Seq) -> Result<Vec<Record>> {
        let events = self.0.open_table(EVENTS)?;
        let later = events.range(seq.next().0..)?.take(MERGED_SUBJECTS);
        later.map(|entry| record(&events, entry?.0.value())).collect()
    }

    pub fn last(&self, filter: &Filter) -> Result<Option<Record>> {
        let index = self.0.open_table(BY_SUBJECT)?;
        let mut last = None;
        for subject in subjects(&index, filter, usize::MAX)? {
            last = last.max(newest(&index, &subject)?);
        }
        let events = self.0.open_table(EVENTS)?;
        last.map(|seq| record(&events, seq)).transpose()
    }

    /// Some of the matching events from `from` on, perhaps none, and where to go on from.
    pub fn page(&self, filter: &Filter, from: Seq) -> Result<(Vec<Record>, Seq)> {
        let head = self.head()?;
        let events = self.0.open_table(EVENTS)?;
        // The index keeps one sandbox's history from costing as much as everyone's.
        let far_behind = head.0.saturating_sub(from.0) > MERGED_SUBJECTS as u64;
        let indexed = if far_behind { self.indexed(filter, from)? } else { None };
        let candidates: Box<dyn Iterator<Item = Result<(Seq, Option<Record>)>>> = match indexed {
            Some(seqs) => {
                Box::new(seqs.into_iter().map(|seq| Ok((Seq(seq), Some(record(&events, seq)?)))))
            }
            None => Box::new(events.range(from.0..)?.map(|entry| {
                let (seq, event) = entry?;
                let (seq, (subject, payload)) = (Seq(seq.value()), event.value());
                let subject = Some(parse(subject)?).filter(|subject| filter.matches(subject));
                let record =
                    |subject| Record { seq, subject, payload: Bytes::copy_from_slice(payload) };
                Ok((seq, subject.map(record)))
            })),
        };
        let (mut records, mut bytes) = (Vec::new(), 0);
        for (seen, candidate) in candidates.enumerate() {
            let (seq, record) = candidate?;
            bytes += record.as_ref().map_or(0, |record| record.payload.len());
            records.extend(record);
            if seen + 1 == PAGE_EVENTS || bytes >= PAGE_BYTES {
                return Ok((records, seq.next()));
            }
        }
        Ok((records, from.max(head.next())))
    }

    /// The first matching sequences from `from` on, unless too many subjects match.
    fn indexed(&self, filter: &Filter, from: Seq) -> Result<Option<Vec<u64>>> {
        let index = self.0.open_table(BY_SUBJECT)?;
        let subjects = subjects(&index, filter, MERGED_SUBJECTS + 1)?;
        if subjects.len() > MERGED_SUBJECTS {
            return Ok(None);
        }
        let mut seqs = Vec::new();
        for subject in subjects.iter().map(Subject::as_str) {
            let until = seqs.get(PAGE_EVENTS - 1).copied().unwrap_or(u64::MAX);
            for entry in index.range((subject, from.0)..=(subject, until))?.take(PAGE_EVENTS) {
                seqs.push(entry?.0.value().1);
            }
            seqs.sort_unstable();
            seqs.truncate(PAGE_EVENTS);
        }
        Ok(Some(seqs))
    }
}

/// Up to `limit` matching subjects that have an event, with one seek for each subject looked at.
fn subjects(
    index: &ReadOnlyTable<(&'static str, u64), ()>,
    filter: &Filter,
    limit: usize,
) -> Result<Vec<Subject>> {
    if let Ok(exact) = Subject::new(filter.as_str()) {
        return Ok(vec![exact]);
    }
    let mut found = Vec::new();
    let mut after = filter.prefix().to_owned();
    while found.len() < limit {
        let rest = (Bound::Excluded((after.as_str(), u64::MAX)), Bound::Unbounded);
        let Some(entry) = index.range(rest)?.next() else { break };
        after = entry?.0.value().0.to_owned();
        if !after.starts_with(filter.prefix()) {
            break;
        }
        found.extend(Some(parse(&after)?).filter(|subject| filter.matches(subject)));
    }
    Ok(found)
}

fn newest(
    index: &impl ReadableTable<(&'static str, u64), ()>,
    subject: &Subject,
) -> Result<Option<u64>> {
    let subject = subject.as_str();
    let entry = index.range((subject, 0)..=(subject, u64::MAX))?.next_back().transpose()?;
    Ok(entry.map(|(key, _)| key.value().1))
}

fn record(events: &ReadOnlyTable<u64, (&'static str, &'static [u8])>, seq: u64) -> Result<Record> {
    let event = events.get(seq)?.ok_or_else(|| lacks(&format!("event {seq}")))?;
    let (subject, payload) = event.value();
    Ok(Record { seq: Seq(seq), subject: parse(subject)?, payload: Bytes::copy_from_slice(payload) })
}

fn number(numbers: &impl ReadableTable<&'static str, u64>, name: &str) -> Result<u64> {
    Ok(numbers.get(name)?.ok_or_else(|| lacks(&format!("its {name}")))?.value())
}

fn parse(subject: &str) -> Result<Subject> {
    Subject::new(subject).map_err(|error| Error::Corrupted(error.message))
}

fn lacks(what: &str) -> Error {
    Error::Corrupted(format!("it lacks {what}"))
}
