//! From JSON to a plan, in each of its forms.

mod json;
mod ops;
mod ranks;
mod short;
mod template;

use std::ops::RangeInclusive;

pub(super) use json::read_file;
use json::{Text, Whole};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::{Algorithm, Collective, Form, Plan, check, limit};
use crate::error::{Result, ensure, error};

#[derive(Deserialize)]
#[serde(expecting = "a plan")]
struct Document<'a> {
    name: String,
    collective: String,
    protocol: Option<String>,
    inplace: Option<bool>,
    #[serde(borrow)]
    gpus: Option<Vec<&'a RawValue>>,
    min_message_size: Option<Whole>,
    max_message_size: Option<Whole>,
    algorithm: Option<IgnoredAny>,
    pairs: Option<IgnoredAny>,
}

/// The keys of a `gpus` entry that tell the dialects apart.
#[derive(Deserialize)]
#[serde(expecting = "an entry of `gpus`")]
struct Dialect {
    #[serde(rename = "inputChunks")]
    older: Option<IgnoredAny>,
    operations: Option<IgnoredAny>,
    dynamic_input_chunks: Option<IgnoredAny>,
}

impl Document<'_> {
    fn sizes(&self) -> RangeInclusive<u64> {
        self.min_message_size.map_or(0, |least| least.0)
            ..=self.max_message_size.map_or(u64::MAX, |most| most.0)
    }
}

pub(super) fn read(text: &str) -> Result<Plan> {
    let text = Text::new(text)?;
    let document: Document<'_> = text.whole()?;
    let (collective, sizes) = (Collective::named(&document.collective), document.sizes());
    ensure!(!sizes.is_empty(), "min_message_size is {}, above max_message_size", sizes.start());
    let only_all_to_all = || {
        let name = document.collective.escape_debug().to_string();
        ensure!(
            collective == Collective::AllToAll,
            "a plan of this form is an alltoallv, not \"{name:.40}\""
        );
        Ok(())
    };
    let (form, ranks) = match &document.gpus {
        None if document.algorithm.is_none() && document.pairs.is_none() => {
            return Err(error!(Invalid, "a plan needs one of the keys `gpus`, `algorithm` and `pairs`"));
        }
        None => only_all_to_all().and_then(|()| short::read(text))?,
        Some(gpus) => {
            ensure!(limit::RANKS.check(gpus.len())? > 0, "`gpus` is empty");
            let dialect: Dialect = text.part(gpus[0]).map_err(|why| why.within("rank 0"))?;
            ensure!(
                dialect.older.is_none(),
                "the plan is in MSCCL++'s older dialect (`inputChunks`), which MSCCL++ no longer reads either; \
                 generate it again with the current DSL"
            );
            ensure!(
                dialect.dynamic_input_chunks.is_none(),
                "templates with `dynamic_input_chunks` are unfinished in MSCCL++ and have no defined meaning; \
                 any ordinary alltoall plan takes sizes at run time"
            );
            let form = if dialect.operations.is_some() {
                only_all_to_all().and_then(|()| template::check(text, gpus))?;
                Form::Builtin { algorithm: Algorithm::Direct, pairs: None }
            } else {
                Form::Compiled(check::compile(&ranks::read(text, &document, gpus)?)?)
            };
            (form, Some(gpus.len()))
        }
    };
    Ok(Plan::of(document.name, collective, sizes, form, ranks))
}
