//! Routes requests to queue groups.

use std::collections::VecDeque;
use std::task::{Context, Poll};

use futures_util::future::select_all;
use futures_util::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;
use sandkeep_bus::{
    Answer, Answers, BoxStream, Bytes, Filter, Request, Subject, check_group, check_size,
    no_responder,
};
use sandkeep_types::Result;
use tokio::sync::mpsc;

#[derive(Default)]
pub(crate) struct Broker {
    /// Whoever has waited longest for a request comes first.
    members: Mutex<VecDeque<Member>>,
}

struct Member {
    filter: Filter,
    group: String,
    requests: mpsc::UnboundedSender<Request>,
}

/// The requests that a member has not taken yet. If it leaves, they have reached nobody, and their
/// senders may try again.
struct Queue(mpsc::UnboundedReceiver<Request>);

impl Queue {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Option<Request>> {
        self.0.poll_recv(context)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.0.close();
        while let Ok(request) = self.0.try_recv() {
            let error = no_responder(&request.subject);
            request.finish(Err(error)).now_or_never();
        }
    }
}

/// The answers to one request from every group that got it. There is at least one.
pub(crate) struct Dispatched(Vec<Answers>);

impl Broker {
    pub fn serve(&self, filter: &Filter, group: &str) -> Result<BoxStream<'static, Request>> {
        check_group(group)?;
        let (requests, queue) = mpsc::unbounded_channel();
        let mut queue = Queue(queue);
        let member = Member { filter: filter.clone(), group: group.to_owned(), requests };
        self.members.lock().push_back(member);
        Ok(stream::poll_fn(move |context| queue.poll(context)).boxed())
    }

    pub fn dispatch(&self, subject: &Subject, payload: &Bytes) -> Result<Dispatched> {
        check_size("request", subject, payload)?;
        let mut members = self.members.lock();
        let mut chosen: Vec<Member> = Vec::new();
        let mut answers = Vec::new();
        for _ in 0..members.len() {
            let Some(member) = members.pop_front().filter(|it| !it.requests.is_closed()) else {
                continue;
            };
            if !member.filter.matches(subject) || chosen.iter().any(|it| it.group == member.group) {
                members.push_back(member);
                continue;
            }
            let (request, answer) = Request::direct(subject.clone(), payload.clone());
            if member.requests.send(request).is_ok() {
                chosen.push(member);
                answers.push(answer);
            }
        }
        members.extend(chosen);
        if answers.is_empty() { Err(no_responder(subject)) } else { Ok(Dispatched(answers)) }
    }
}

impl Dispatched {
    /// Like [`Answers::next`].
    pub async fn next(&mut self) -> Answer {
        select_all(self.0.iter_mut().map(|answers| Box::pin(answers.next()))).await.0
    }
}
