//! A body on its way through, one frame at a time.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::HeaderMap;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use crate::gate::Ticket;
use crate::secrets::Veil;

/// One that is passed on as it comes, or one that the proxy has whole.
pub type Reply = Either<Relayed, Full<Bytes>>;

pub struct Relayed {
    /// `None` once it has ended.
    source: Option<Incoming>,
    veil: Option<Veil>,
    /// These wait behind what the veil still holds.
    trailers: Option<HeaderMap>,
    /// The request stays open to review for as long as either of its bodies flows.
    _ticket: Arc<Ticket>,
}

impl Relayed {
    pub fn new(source: Incoming, veil: Option<Veil>, ticket: Arc<Ticket>) -> Self {
        Self { source: Some(source), veil, trailers: None, _ticket: ticket }
    }

    fn held(&self) -> usize {
        self.veil.as_ref().map_or(0, Veil::held)
    }
}

impl Body for Relayed {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        while let Some(source) = &mut this.source {
            let frame = ready!(Pin::new(source).poll_frame(cx)).transpose()?;
            let Some(veil) = &mut this.veil else { return Poll::Ready(frame.map(Ok)) };
            let data = match frame.map(Frame::into_data) {
                Some(Ok(data)) => veil.pass(&data),
                last => {
                    this.source = None;
                    this.trailers = last.and_then(|frame| frame.err()?.into_trailers().ok());
                    this.trailers.iter_mut().for_each(|trailers| veil.cover_headers(trailers));
                    veil.release()
                }
            };
            if !data.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(data.into()))));
            }
        }
        Poll::Ready(this.trailers.take().map(|trailers| Ok(Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.source.as_ref().is_none_or(Body::is_end_stream)
            && self.held() == 0
            && self.trailers.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        match self.source.as_ref().and_then(|source| source.size_hint().exact()) {
            Some(rest) => SizeHint::with_exact(rest.saturating_add(self.held() as u64)),
            None => SizeHint::default(),
        }
    }
}
