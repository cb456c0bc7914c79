//! Wrappers of the vote for collective calls. `agree` and `barrier` are each just a vote.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Comm;
use super::vote::Agreement;
use crate::error::{Error, Result};
use crate::progress;
use crate::transport::{Key, decode, encode};

impl Comm {
    /// Combines all ranks' `agreement`. Returns the same error on all ranks if any has one, or if their `call`s differ.
    /// So `call` should state every argument that they must agree on.
    pub(crate) async fn vote(&self, key: Key, call: &str, agreement: Result<Agreement>) -> Result<Agreement> {
        self.engine().check_usable()?;
        // A vote that some rank missed poisons the communicator: the ranks' call numbers no longer match.
        self.or_poison(self.0.voters.vote(key, call, agreement).await)
    }

    /// Returns `outcome`, unless some rank has an error or makes another call.
    pub(crate) async fn confirm<T>(&self, key: Key, call: &str, outcome: Result<T>) -> Result<T> {
        self.vote(key, call, outcome.as_ref().map(|_| Agreement::default()).map_err(Clone::clone))
            .await
            .and(outcome)
    }

    /// A blocking [`confirm`](Self::confirm) that is a collective call of its own.
    pub(crate) fn agree_on<T>(&self, call: &str, outcome: Result<T>) -> Result<T> {
        let key = self.next_key();
        progress::block_on(self.confirm(key, call, outcome))
    }

    /// An allgather of small values. Returns those of the ranks that have one, in order of rank.
    pub(crate) fn share<T: Serialize + DeserializeOwned>(
        &self,
        call: &str,
        value: Result<Option<T>>,
    ) -> Result<Vec<T>> {
        let agreement = value
            .map(|value| Agreement { message_to_all: value.as_ref().map(encode), ..Agreement::default() });
        let agreement = progress::block_on(self.vote(self.next_key(), call, agreement))?;
        agreement.messages.iter().map(|(_, bytes)| decode(bytes)).collect()
    }

    /// Has rank 0 do `work`, and gives every rank the outcome.
    pub(crate) fn on_first<T: Serialize + DeserializeOwned>(
        &self,
        call: &str,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let mut outcomes = self.share(call, Ok((self.rank() == 0).then(work)))?;
        outcomes.swap_remove(0).map_err(Error::agreed)
    }

    /// Turns one rank's error into everyone's: returns `outcome` if every rank's is `Ok`, and
    /// otherwise the error of the lowest rank that has one. Every rank must call it.
    ///
    /// ```no_run
    /// # use rankweave::{Comm, Error, ErrorKind, Options};
    /// # let comm = Comm::init(&Options::default())?;
    /// let text = std::fs::read_to_string(format!("part-{}.txt", comm.rank()));
    /// let text = comm.agree(text.map_err(|cause| Error::new(ErrorKind::Io, cause.to_string())))?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        self.agree_on("agree", outcome)
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.agree_on("barrier", Ok(()))
    }
}
