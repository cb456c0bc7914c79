//! Broadcast.

use crate::comm::Comm;
use crate::device::{Region, ViewMut};
use crate::element::Element;
use crate::error::Result;
use crate::transport::{Key, progress};

/// Copies `data` from `root` to the other ranks, who have agreed on both.
///
/// Within a node all read from the root at once. Otherwise the data goes down a binomial tree.
pub(crate) async fn broadcast(comm: &Comm, key: Key, root: usize, data: Region<'_>) -> Result<()> {
    let size = comm.size();
    if data.is_empty() || size == 1 {
        return Ok(());
    }
    // Ranks are numbered from the root here.
    let (me, rank_of) = ((comm.rank() + size - root) % size, |number: usize| (number + root) % size);
    let (parent, children): (usize, Vec<usize>) = if comm.is_all_ipc() {
        (0, if me == 0 { (1..size).collect() } else { Vec::new() })
    } else {
        let levels = (me | size.next_power_of_two()).trailing_zeros();
        (
            me & me.wrapping_sub(1),
            (0..levels).rev().map(|level| me + (1 << level)).filter(|&child| child < size).collect(),
        )
    };
    if me != 0 {
        comm.engine().transfer(&[comm.receiving(rank_of(parent), key, data)]).await?;
    }
    let sends: Vec<_> = children.into_iter().map(|child| comm.sending(rank_of(child), key, data)).collect();
    comm.engine().transfer(&sends).await
}

impl Comm {
    /// Copies `data` from `root` to all other ranks. Every rank must call it, with as many elements.
    pub fn broadcast<'a, T: Element>(&self, root: usize, data: impl Into<ViewMut<'a, T>>) -> Result<()> {
        let (key, data) = (self.next_key(), data.into().region());
        let call = format!("broadcast({} bytes from rank {root})", data.len());
        progress::block_on(async {
            self.confirm(key, &call, self.check_rank("root", root).and(self.device().check_owns(data)))
                .await?;
            self.or_poison(broadcast(self, key, root, data).await)
        })
    }
}
