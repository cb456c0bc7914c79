//! A layer of experts on one stream: dispatch, a kernel that applies each rank's experts, and combine.
//!
//!     cargo build --release --example experts
//!     mpirun -n 4 target/release/examples/experts
//!
//! The host never learns how many tokens an expert has got. To keep it short, expert `e` only multiplies by `e + 1`.

use rankweave::{
    Backend, Comm, DeviceBuffer, Error, ErrorKind, ExpertLayer, Kernel, Launch, Options, PreparedGroup,
    Result,
};

const TOKENS: usize = 100;
const WIDTH: usize = 64;
const LOCAL_EXPERTS: usize = 4;
const CHOICES: usize = 2;

/// The same for CUDA and HIP. Each expert's rows follow those of the one before.
const SOURCE: &str = r#"
extern "C" __global__ void apply(const float* rows, const long long* counts, float* answers, int experts, int first, int width) {
    const long long at = blockIdx.x * blockDim.x + threadIdx.x;
    long long end = 0;
    for (int expert = 0; expert < experts; ++expert) {
        const long long start = end;
        end += counts[expert] * width;
        if (start <= at && at < end) answers[at] = (first + expert + 1) * rows[at];
    }
}"#;

fn apply_on_cpu(rows: &[f32], counts: &[i64], answers: &mut [f32], first: usize) {
    let factors = counts
        .iter()
        .zip(first + 1..)
        .flat_map(|(&count, factor)| std::iter::repeat_n(factor, count as usize * WIDTH));
    for ((answer, value), factor) in answers.iter_mut().zip(rows).zip(factors) {
        *answer = factor as f32 * value;
    }
}

fn main() -> Result<()> {
    let comm = Comm::init(&Options::default())?;
    let (device, experts, first) = (comm.device(), LOCAL_EXPERTS * comm.size(), LOCAL_EXPERTS * comm.rank());
    let layer = ExpertLayer::new(experts, CHOICES, WIDTH);
    // Room for the worst case, in which all tokens choose this rank's experts.
    let room = comm.size() * TOKENS * CHOICES * WIDTH;

    // A gate would work these out on the device. Every seventh choice is dropped.
    let tokens = Vec::from_iter((0..TOKENS * WIDTH).map(|at| ((at + 5 * comm.rank()) % 23) as f32));
    let ids = Vec::from_iter(
        (0..TOKENS * CHOICES).map(|at| if at % 7 == 0 { -1 } else { ((at * at + first) % experts) as i32 }),
    );
    let weights = Vec::from_iter((0..TOKENS * CHOICES).map(|at| [0.25f32, 0.75][at % CHOICES]));

    let floats = |len| DeviceBuffer::<f32>::zeros(device, len);
    let inputs = [DeviceBuffer::from_slice(device, &tokens)?, floats(room)?];
    let buffers =
        (inputs, DeviceBuffer::from_slice(device, &ids)?, DeviceBuffer::<i64>::zeros(device, LOCAL_EXPERTS)?);
    let mut dispatch = PreparedGroup::over(buffers, |group, ([tokens, rows], ids, counts)| {
        group.dispatch(&comm, layer, tokens, ids, rows, counts);
        Ok(())
    })?;
    let outputs = [floats(room)?, DeviceBuffer::from_slice(device, &weights)?, floats(TOKENS * WIDTH)?];
    let buffers = (outputs, DeviceBuffer::<i32>::zeros(device, ids.len())?);
    let mut combine = PreparedGroup::over(buffers, |group, ([answers, weights, sums], ids)| {
        group.combine(&comm, layer, answers, ids, weights, sums);
        Ok(())
    })?;
    let kernel = (device.info().backend != Backend::Cpu)
        .then(|| Kernel::compile(device, SOURCE, "apply", &[]))
        .transpose()?;

    let sums = device.stream()?.chain(|chain| {
        let (dispatch, ([_, rows], ids, counts)) = chain.group(&mut dispatch)?;
        let (combine, ([answers, _, sums], same_ids)) = chain.group(&mut combine)?;
        chain.enqueue(dispatch)?;
        match &kernel {
            Some(kernel) => {
                let [experts, first, width] = [LOCAL_EXPERTS, first, WIDTH].map(|size| (size as i32).into());
                // SAFETY: these are the kernel's arguments, and the counts keep it within the rows.
                unsafe {
                    chain.launch(
                        kernel,
                        Launch::covering(room),
                        &[rows.into(), counts.into(), answers.into(), experts, first, width],
                    )
                }
            }
            None => chain.run_on_cpu(move |memory| {
                apply_on_cpu(memory.read(rows), memory.read(counts), memory.write(answers), first)
            }),
        }?;
        chain.copy(ids, same_ids)?;
        chain.enqueue(combine)?;
        chain.to_vec(sums)
    })?;

    let factor = |token: usize| {
        (token * CHOICES..).take(CHOICES).map(|at| weights[at] * (ids[at] + 1) as f32).sum::<f32>()
    };
    let is_right = (0..TOKENS * WIDTH).all(|at| sums[at] == factor(at / WIDTH) * tokens[at]);
    comm.agree(if is_right { Ok(()) } else { Err(Error::new(ErrorKind::Verification, "a sum is wrong")) })?;
    if comm.rank() == 0 {
        println!(
            "{} tokens have been through {experts} experts, and all sums are right",
            TOKENS * comm.size()
        );
    }
    Ok(())
}
