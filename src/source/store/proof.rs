//! Finds a response that is the object as stored, when the first one does not show that by itself.
//!
//! A server may expand what is stored as gzip and compress what is not, so one `Accept-Encoding`
//! after another is tried. A conforming server never brings a read here.

use super::{
    Store,
    client::Action,
    http::Response,
    measure::measure,
    read::{Body, Wanted},
    response::{self, Flaw, Traits},
};
use crate::source::{Error, Result, Version};
use futures_util::{StreamExt, stream};
use std::ops::Range;
use tokio::sync::Notify;

/// The kind of response that has proved to be one version of an object as it is stored.
#[derive(Clone)]
pub struct Proven {
    version: Version,
    /// An index into the dialect's encodings.
    encoding: usize,
    traits: Traits,
}

impl Store {
    fn proven(&self, wanted: Wanted<'_>) -> Option<Proven> {
        let proven = self.proven.get(wanted.key)?;
        (proven.version == wanted.attrs.version).then_some(proven)
    }

    /// The index of the encoding to ask with first.
    pub(super) fn first_encoding(&self, wanted: Wanted<'_>) -> usize {
        self.proven(wanted).map_or(0, |proven| proven.encoding)
    }

    /// `answer` is to a request with the encoding `first`. `alive` is notified while bytes come.
    pub(super) async fn prove(
        &self,
        wanted: Wanted<'_>,
        (first, answer): (usize, Result<Response, Flaw>),
        alive: &Notify,
    ) -> Result<Body> {
        let (encodings, size) = (self.dialect().encodings, wanted.attrs.size);
        let (mut known, mut answer) = (self.proven(wanted), Some(answer));
        // Responses of the right length that may yet have been recoded.
        let mut doubtful: Vec<Proven> = Vec::new();
        let mut flaw = Flaw::Length;
        for turn in 0..=encodings.len() {
            let mut encoding = (first + turn) % encodings.len();
            // No request brought a better one, so those are the object unless they differ.
            if turn == encodings.len() {
                let Some(only) = doubtful.first() else { break };
                if doubtful
                    .iter()
                    .any(|it| it.traits.coding != only.traits.coding)
                {
                    flaw = Flaw::Recoded;
                    break;
                }
                (encoding, known) = (only.encoding, Some(only.clone()));
            }
            let answer = match answer.take() {
                Some(answer) => answer,
                None => self.answer(wanted, encoding).await?,
            };
            let (extent, response) =
                match answer.and_then(|it| Ok((response::extent(&it, size)?, it))) {
                    Ok(sound) => sound,
                    Err(found) => {
                        flaw = found;
                        continue;
                    }
                };
            let traits = Traits::of(&response);
            let is_known = known
                .as_ref()
                .is_some_and(|it| it.encoding == encoding && it.traits == traits);
            if traits.lacks_total && !is_known && !self.ends_at_size(wanted, encoding).await? {
                continue;
            }
            // Counting a whole object again for each of its ranges would multiply the traffic.
            let is_counted = is_known && traits.is_repeatable() && *wanted.range != extent;
            let body = if traits.has_length || is_counted {
                self.stream(response, wanted, &extent)?
            } else {
                let (part, length) = (wanted.part_of(&extent)?, extent.end - extent.start);
                match measure(response, part, length, &self.held, alive).await? {
                    Some(bytes) => stream::iter([Ok(bytes)]).boxed(),
                    None => continue,
                }
            };
            // A server that could have sent gzip and did not has neither expanded nor compressed.
            let is_plain = encodings[encoding] == "gzip" && traits.coding.is_none();
            let is_stored = is_known || is_plain || !traits.may_be_recoded();
            let is_worth_keeping = !is_known && (encoding != 0 || traits.needs_proof());
            let proven = Proven {
                version: wanted.attrs.version.clone(),
                encoding,
                traits,
            };
            if !is_stored {
                doubtful.push(proven);
                continue;
            }
            if is_worth_keeping {
                self.proven.insert(wanted.key.into(), proven);
            }
            self.flaws.succeeded(Action::Read, wanted.key);
            return Ok(body);
        }
        // On some servers an object can change its size and keep its ETag.
        self.check_listed(wanted).await?;
        let cause = flaw.describe(size);
        Err(
            match self
                .flaws
                .may_pass(Action::Read, wanted.key, self.client.grace())
            {
                true => Error::Unavailable(cause),
                false => Error::Failed(cause),
            },
        )
    }

    /// Whether what the server takes ranges of has the listed size: of its last byte and the one
    /// after that, exactly one must come.
    async fn ends_at_size(&self, wanted: Wanted<'_>, encoding: usize) -> Result<bool> {
        let size = wanted.attrs.size;
        let range: &Range<u64> = &(size.saturating_sub(1)..size + 1);
        match self.answer(Wanted { range, ..wanted }, encoding).await {
            Ok(Ok(response)) => {
                let traits = Traits::of(&response);
                let ends = response::extent(&response, size).is_ok_and(|it| it.end == size);
                Ok(ends && (traits.has_length || !traits.is_whole))
            }
            Ok(Err(_)) | Err(Error::Changed) => Ok(false),
            Err(error) => Err(error),
        }
    }
}
