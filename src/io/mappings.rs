//! What a virtual dataset takes of its sources, as its creation property list says.

use std::ffi::{CStr, c_char};

use hdf5::Dataspace;
use hdf5::sync::sync;
use hdf5_sys::{h5p, h5s};

use super::selection::Stripes;

/// A dataset that a virtual dataset maps.
pub(super) struct VirtualSource {
    pub file: String,
    pub dataset: String,
    /// Whether a name has `%b`, and so stands for as many numbered sources as there are.
    pub is_pattern: bool,
    /// Where it lies along each axis of the virtual dataset, or else a box around that. `None` if it lies nowhere.
    pub place: Option<Vec<Stripes>>,
    /// The least number of elements that it must have. That is 0 if the mapping is unlimited.
    pub elements: usize,
    /// The least sizes that it must have. There are none if all of it is mapped.
    pub needed: Vec<usize>,
}

fn is_hyperslab(space: &Dataspace) -> bool {
    // SAFETY: the space is live.
    sync(|| unsafe { h5s::H5Sget_select_type(space.id()) }) == h5s::H5S_sel_type::H5S_SEL_HYPERSLABS
}

/// A selection as stripes if it is regular, and otherwise the box around it. What is unlimited is `usize::MAX`.
fn stripes_of(space: &Dataspace) -> Option<Vec<Stripes>> {
    let mut fields = [(); 4].map(|()| vec![0; space.ndim()]);
    let [first, second, third, fourth] = fields.each_mut().map(|field| field.as_mut_ptr());
    // SAFETY: the space is live, and each array has an entry for each dimension.
    let (is_regular, status) = sync(|| unsafe {
        if is_hyperslab(space) && h5s::H5Sis_regular_hyperslab(space.id()) > 0 {
            (true, h5s::H5Sget_regular_hyperslab(space.id(), first, second, third, fourth))
        } else {
            (false, h5s::H5Sget_select_bounds(space.id(), first, second))
        }
    });
    let along = |axis: usize| match fields.each_ref().map(|field| field[axis] as usize) {
        [start, stride, count, block] if is_regular => Stripes { start, stride, count, block },
        [lowest, highest, ..] => Stripes::run(lowest..highest.saturating_add(1)),
    };
    (status >= 0).then(|| (0..space.ndim()).map(along).collect())
}

/// The sources of a virtual dataset with this creation list; none for any other dataset.
pub(super) fn virtual_sources(list: &hdf5::PropertyList) -> Vec<VirtualSource> {
    let (mut count, mut name) = (0, [0 as c_char; 4097]);
    // SAFETY: the list is live, the name's buffer is longer than stated and so ends in a NUL, and each new id is given
    // one owner.
    sync(|| unsafe {
        h5p::H5Pget_virtual_count(list.id(), &mut count);
        let source = |index| {
            let [file, dataset] = [h5p::H5Pget_virtual_filename, h5p::H5Pget_virtual_dsetname].map(|get| {
                let is_found = get(list.id(), index, name.as_mut_ptr(), 4096) > 0;
                is_found.then(|| CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned())
            });
            let names = [file?, dataset?];
            let is_pattern = names.iter().any(|name| name.replace("%%", "").contains("%b"));
            let [file, dataset] = names.map(|name| name.replace("%%", "%"));
            let [in_whole, in_source] = [h5p::H5Pget_virtual_vspace, h5p::H5Pget_virtual_srcspace]
                .map(|get| hdf5::from_id::<Dataspace>(get(list.id(), index)).ok());
            let place = in_whole.as_ref().and_then(stripes_of);
            let mut source =
                VirtualSource { file, dataset, is_pattern, place, elements: 0, needed: Vec::new() };
            if source.place.iter().flatten().all(|stripes| stripes.end() < usize::MAX) {
                source.elements = h5s::H5Sget_select_npoints(in_whole?.id()).max(0) as usize;
                let taken = in_source.filter(is_hyperslab).as_ref().and_then(stripes_of);
                source.needed = taken.iter().flatten().map(Stripes::end).collect();
            }
            Some(source)
        };
        (0..count).filter_map(source).collect()
    })
}
