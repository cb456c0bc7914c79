//! Adds two vectors on all devices of one process, under each distribution. It needs no mpirun.
//!
//!     vector_add [DEVICE]...        # default: all; try 0 0 0 0 on one card

use rankweave::{
    Backend, Devices, Distribution, Distributor, Error, ErrorKind, Executor, Kernel, Launch, Result,
};

const LEN: usize = 1_000_003;
/// The same for CUDA and HIP.
const SOURCE: &str = r#"
extern "C" __global__ void add(float* sum, const float* term, unsigned long long len) {
    const unsigned long long i = (unsigned long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) sum[i] += term[i];
}"#;

fn main() -> Result<()> {
    let ordinals: Result<Vec<usize>, _> = std::env::args().skip(1).map(|word| word.parse()).collect();
    let ordinals = ordinals.map_err(|_| Error::new(ErrorKind::Invalid, "usage: vector_add [DEVICE]..."))?;
    let devices = if ordinals.is_empty() {
        Devices::all(Backend::Auto)
    } else {
        Devices::open(Backend::Auto, &ordinals)
    }?;
    println!("{devices}");

    let mut executor = Executor::new(&devices)?;
    let on_gpus = devices[0].info().backend != Backend::Cpu;
    let kernels = executor
        .run(|_, stream| on_gpus.then(|| Kernel::compile(stream.device(), SOURCE, "add", &[])).transpose())?;
    let [a, b] = [f32::sin, f32::cos].map(|wave| Vec::from_iter((0..LEN).map(|index| wave(index as f32))));

    let weighted = Distribution::Weighted(devices.measure_weights()?);
    for distribution in [Distribution::Block, Distribution::Cyclic, Distribution::BlockCyclic(1000), weighted]
    {
        let distributor = Distributor::new(&devices, distribution.clone())?;
        let (mut sums, terms) = std::thread::scope(|scope| {
            let terms = distributor.start_scatter(scope, &b);
            Ok::<_, Error>((distributor.scatter(&a)?, terms.wait()?))
        })?;
        executor.run_with(sums.iter_mut(), |index, stream, sum| {
            let (term, len) = (&terms[index], sum.len());
            let Some(kernel) = &kernels[index] else {
                // The CPU's buffers are plain slices.
                let pairs = sum
                    .view_mut()
                    .into_slice()
                    .into_iter()
                    .flatten()
                    .zip(term.view().into_slice().unwrap_or_default());
                pairs.for_each(|(sum, term)| *sum += term);
                return Ok(());
            };
            // SAFETY: the arguments are those of `add`, and the buffers are left alone until it has run.
            unsafe { stream.launch(kernel, Launch::covering(len), &[sum.into(), term.into(), len.into()]) }
        })?;
        executor.synchronize()?;

        let mut c = vec![f32::NAN; LEN];
        distributor.gather(&sums, &mut c)?;
        if !(0..LEN).all(|index| c[index] == a[index] + b[index]) {
            return Err(Error::new(
                ErrorKind::Verification,
                format!("the sum is wrong under {distribution:?}"),
            ));
        }
        println!("{distribution:.2?}: parts of {:?}, sum right", distributor.partition(LEN).lens());
    }
    Ok(())
}
