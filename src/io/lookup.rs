//! Opening an input file and finding a dataset in it, with a message that helps if that fails.

use std::fmt;
use std::path::Path;

use hdf5::{Dataset, File, Group, LinkType, OpenMode};

use super::{attributes, raw};
use crate::error::{Result, ensure, error};

pub(super) fn open(path: &Path) -> Result<File> {
    let refused = |why: &dyn fmt::Display| error!(Invalid, "cannot read {}: {why}", path.display());
    // Opening a pipe would wait for a writer.
    if !std::fs::metadata(path).map_err(|cause| refused(&cause))?.is_file() {
        return Err(refused(&"it is not a file"));
    }
    raw::open(path, OpenMode::Read).map_err(|cause| match raw::cause(&cause) {
        cause if cause.contains("signature not found") => refused(
            &"it is not an HDF5 file; convert it with h5py, or save it as netCDF-4 or with MATLAB's -v7.3",
        ),
        cause => refused(&cause),
    })
}

/// The name of the dataset that holds the values of `name`.
///
/// netCDF-4 stores a dimension as a dataset of its name that holds nothing. A variable of the same name, unless it is
/// that dimension's coordinates, is stored under another.
pub(super) fn resolve(file: &File, path: &Path, name: &str) -> Result<String> {
    let label = file.dataset(name).ok().and_then(|dataset| attributes::text(&dataset, "NAME"));
    if !label.is_some_and(|label| label.starts_with("This is a netCDF dimension but not a netCDF variable")) {
        return Ok(name.into());
    }
    let (group, last) = name.rsplit_once('/').unwrap_or(("", name));
    let variable = format!("{group}/_nc4_non_coord_{last}");
    ensure!(
        file.link_exists(&variable),
        "{name} in {} is a netCDF dimension, which has a length but no values",
        path.display()
    );
    Ok(variable)
}

pub(super) fn find(file: &File, path: &Path, name: &str) -> Result<Dataset> {
    const LISTED: usize = 20;
    file.dataset(name).map_err(|cause| {
        let problem = match file.group(name) {
            Ok(group) if is_sparse(&group) => {
                let path = path.display();
                return error!(Invalid, "{name} in {path} is a sparse matrix; store it as a dense one");
            }
            Ok(_) => "is a group, not a dataset".into(),
            Err(_) if file.link_exists(name) => format!("cannot be opened: {}", raw::cause(&cause)),
            Err(_) => "does not exist".into(),
        };
        let mut names = Vec::new();
        list(file, "", &mut 10_000, &mut names);
        names.sort_by_cached_key(|other| strsim::levenshtein(name, other));
        let rest = if names.len() > LISTED { ", ..." } else { "" };
        let known =
            if names.is_empty() { "none".into() } else { names[..names.len().min(LISTED)].join(", ") };
        error!(Invalid, "{name} in {} {problem}; its datasets are: {known}{rest}", path.display())
    })
}

/// Whether a group has the index arrays of a sparse matrix, as SciPy (and so AnnData), MATLAB or Julia names them.
fn is_sparse(group: &Group) -> bool {
    const PARTS: [&[&str]; 4] =
        [&["indices", "indptr"], &["row", "col", "data"], &["jc"], &["colptr", "rowval"]];
    PARTS.iter().any(|names| names.iter().all(|name| group.link_exists(name)))
}

/// Collects the datasets below `group`, looking at no more than `budget` links: groups can form loops.
fn list(group: &Group, prefix: &str, budget: &mut usize, names: &mut Vec<String>) {
    const DEEPEST: usize = 16;
    for (name, link) in
        group.links(hdf5::IndexType::Name, hdf5::IterationOrder::Increasing).unwrap_or_default()
    {
        if *budget == 0 {
            return;
        }
        *budget -= 1;
        let full = format!("{prefix}/{name}");
        if link.link_type == LinkType::External {
            continue;
        } else if group.dataset(&name).is_ok() {
            names.push(full);
        } else if let Ok(inner) = group.group(&name)
            && link.link_type == LinkType::Hard
            && full.matches('/').count() < DEEPEST
        {
            list(&inner, &full, budget, names);
        }
    }
}
