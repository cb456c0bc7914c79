//! Turns a communicator's reports on and off, and writes the timeline of all its ranks.

use std::io::Write;
use std::path::Path;
use std::time::Instant;

use serde_json::json;

use super::Comm;
use super::vote::Agreement;
use crate::error::{Result, error};
use crate::progress::{self, Monitor, Span, Track};
use crate::transport::{decode, encode};

impl Comm {
    pub(crate) fn monitor(&self) -> &Monitor {
        &self.0.family.monitor
    }

    pub(crate) fn track(&self, name: &'static str) -> Track<'_> {
        Track { monitor: self.monitor(), name, idle_since: None.into() }
    }

    /// Has this rank call `listener` during products and file transfers, with what it is doing and the
    /// fraction of that which is done. It must not block.
    pub fn on_progress(&self, listener: impl FnMut(&str, f64) + Send + 'static) {
        *self.monitor().listener.lock() = Some(Box::new(listener));
    }

    /// Starts a timeline of products and job steps. Every rank must call it.
    pub fn start_trace(&self) -> Result<()> {
        self.agree_on("start_trace", Ok(()))?;
        *self.monitor().trace.lock() = Some(progress::Trace { origin: Instant::now(), spans: Vec::new() });
        Ok(())
    }

    /// Ends the timeline, and has rank 0 write it as JSON that [Perfetto](https://ui.perfetto.dev) opens, with a
    /// track for each rank and stream. Every rank must call it.
    pub fn write_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        let own =
            self.monitor().trace.lock().take().ok_or_else(|| error!(Invalid, "no trace has been started"));
        let agreement =
            own.map(|trace| Agreement { messages: vec![(0, encode(&trace.spans))], ..Agreement::default() });
        let all = progress::block_on(self.vote(self.next_key(), "write_trace", agreement))?.messages;
        self.on_first("write_trace", || {
            let ranks =
                all.iter().map(|(rank, spans)| Ok((*rank, decode(spans)?))).collect::<Result<Vec<_>>>()?;
            let (path, mut temporary) = (path.as_ref(), path.as_ref().as_os_str().to_owned());
            temporary.push(format!(".{}.part", std::process::id()));
            write(temporary.as_ref(), &ranks).and_then(|()| std::fs::rename(&temporary, path)).map_err(
                |cause| {
                    let _ = std::fs::remove_file(&temporary);
                    error!(Io, "cannot write the trace {}: {cause}", path.display())
                },
            )
        })
    }
}

/// Chrome's trace event format: a process for each rank, and a thread for each track.
fn write(path: &Path, ranks: &[(usize, Vec<Span>)]) -> std::io::Result<()> {
    let mut file = std::io::BufWriter::new(std::fs::File::create(path)?);
    let mut separator = "{\"rankweave_trace\": 1, \"traceEvents\": [\n";
    let mut emit =
        |event: serde_json::Value| write!(file, "{}{event}", std::mem::replace(&mut separator, ",\n"));
    for (rank, spans) in ranks {
        emit(
            json!({"ph": "M", "name": "process_name", "pid": rank, "args": {"name": format!("rank {rank}")}}),
        )?;
        let mut tracks = Vec::new();
        for Span { track, name, start, end } in spans {
            if !tracks.contains(&track) {
                tracks.push(track);
                emit(
                    json!({"ph": "M", "name": "thread_name", "pid": rank, "tid": tracks.len(), "args": {"name": track}}),
                )?;
            }
            let thread = tracks.iter().position(|known| *known == track).map(|index| index + 1);
            let [start, end] = [start, end].map(|time| time.round());
            emit(
                json!({"ph": "X", "name": name, "cat": track, "pid": rank, "tid": thread, "ts": start, "dur": end - start}),
            )?;
        }
    }
    writeln!(file, "\n]}}").and_then(|()| file.flush())
}
