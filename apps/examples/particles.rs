//! Particles that drift round a ring, of which each rank owns a stretch. After each step they migrate
//! to their new owners.
//!
//!     cargo build --release --example particles
//!     mpirun -n 4 target/release/examples/particles

use bytemuck::{Pod, Zeroable};
use rankweave::{Comm, Error, ErrorKind, Options, Reduction, Result, View};

const PER_RANK: u64 = 10_000;
const STEPS: u32 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Particle {
    id: u64,
    /// The whole ring is 2³² long.
    position: u32,
    velocity: u32,
}

impl Particle {
    /// Particle `id` as it is after `steps` steps.
    fn after(id: u64, steps: u32) -> Self {
        let [start, velocity] = [0x9e37_79b9_u32, 0x2545_f491].map(|factor| factor.wrapping_mul(id as u32));
        Self { id, position: start.wrapping_add(steps.wrapping_mul(velocity / 16)), velocity: velocity / 16 }
    }

    fn owner(&self, ranks: usize) -> usize {
        (self.position as usize * ranks) >> 32
    }
}

fn main() -> Result<()> {
    let comm = Comm::init(&Options::default())?;
    let (first, ranks) = (PER_RANK * comm.rank() as u64, comm.size());
    let mut particles: Vec<_> = (first..first + PER_RANK).map(|id| Particle::after(id, 0)).collect();
    for _ in 0..STEPS {
        particles
            .iter_mut()
            .for_each(|particle| particle.position = particle.position.wrapping_add(particle.velocity));
        // Nobody has to count: the receivers learn how many are coming.
        let owners: Vec<_> = particles.iter().map(|particle| particle.owner(ranks)).collect();
        particles =
            comm.route_rows(View::from(&particles).matrix(owners.len(), 1), &owners)?.rows.to_vec()?;
    }

    let all = (0..PER_RANK * ranks as u64).map(|id| Particle::after(id, STEPS));
    particles.sort_by_key(|particle| particle.id);
    let is_right = all.filter(|particle| particle.owner(ranks) == comm.rank()).eq(particles.iter().copied());
    comm.agree(if is_right {
        Ok(())
    } else {
        Err(Error::new(ErrorKind::Verification, "a particle is lost or astray"))
    })?;
    let mut count = [particles.len() as u64];
    comm.reduce(0, &mut count, Reduction::Sum)?;
    if comm.rank() == 0 {
        println!("after {STEPS} steps all {} particles are with their owners", count[0]);
    }
    Ok(())
}
