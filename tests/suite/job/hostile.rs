//! A rank that has joined the job, and then sends anything.
//!
//! The seeded test and the fuzzer in `tests/fuzz` both run [`play`]. The hostile rank writes the layers'
//! private messages by hand. If their layout changes, the seeded test finds that no call succeeds.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use amcell::bytemuck::cast_slice;
use amcell::job::{Job, Match, op};
use amcell::sim::{Faults, Network};
use amcell::splitc::{self, Lock, Memory, Region};
use amcell::{Builder, Endpoint, Failure, ReplyId, RequestId};

/// How many kinds of call the victim makes.
const CALLS: usize = 14;

/// What the two ranks share outside the network.
#[derive(Default)]
struct Stage {
    script: std::vec::IntoIter<u8>,
    /// The header that the victim's current collective expects.
    header: [u64; 4],
    successes: [u32; CALLS],
    has_panicked: bool,
}

fn tag(type_name: &'static str, bytes: u32) -> u64 {
    (RequestId::<()>::named(type_name).number() ^ bytes).into()
}

/// The header of a collective in the whole job. Its last half word is not sent.
fn header(number: u64, kind: u64, element: u64, count: u64) -> [u64; 4] {
    [0, count, element << 32, number | kind << 16]
}

/// Removes the half word after a header of 28 bytes, or after a label and an offer's ID.
fn packed(mut message: Vec<u8>) -> Vec<u8> {
    message.drain(message.len().min(28)..message.len().min(32));
    message
}

impl Stage {
    fn byte(&mut self) -> u64 {
        self.script.next().unwrap_or(0).into()
    }

    /// Mostly a small number, and sometimes one at the edge of a type.
    fn word(&mut self) -> u64 {
        match self.byte() {
            byte @ ..224 => byte % 4,
            byte @ ..240 => u64::MAX - byte % 16,
            _ => 1 << (self.byte() % 64),
        }
    }

    /// The bytes of `head` and of a few more words. One time in eight, they are damaged or cut short.
    fn message(&mut self, head: &[u64], most_words: u64) -> Vec<u8> {
        let tail = Vec::from_iter((0..self.byte() % (most_words + 1)).map(|_| self.word()));
        let mut bytes = cast_slice::<u64, u8>(&[head, &tail].concat()).to_vec();
        match (self.byte(), self.byte() as usize % bytes.len().max(1)) {
            (240.., at) if !bytes.is_empty() => bytes[at] = self.byte() as u8,
            (224.., at) => bytes.truncate(at),
            _ => {}
        }
        bytes
    }

    fn request(&mut self) -> (&'static str, Vec<u8>) {
        let (choice, element) = (self.byte() % 20, tag("u64", 8));
        let (header, label) = (self.header, [0, 1, element | 8 << 32]);
        let (first, second) = (self.word(), self.word());
        let (name, head, most_words): (_, &[u64], _) = match choice {
            0..3 => return ("amcell.job.piece", packed(self.message(&header, 2))),
            3 => {
                let offer = [header[0], header[1], header[2], header[3] | 1 << 8];
                let mut message = packed(cast_slice(&offer).to_vec());
                message
                    .extend(self.message(&[second << 32, first.wrapping_mul(8)], 4).iter().skip(4));
                return ("amcell.job.piece", message);
            }
            4 | 5 => return ("amcell.job.agree", packed(self.message(&header, 0))),
            6 => ("amcell.transfer.short", &label, 3),
            7 => {
                return (
                    "amcell.transfer.offer",
                    packed(self.message(&[0, 1, label[2], second, first.wrapping_mul(8)], 4)),
                );
            }
            8 => ("amcell.transfer.verdict", &[first & 0xFFFF_FFFF | second << 32, self.word()], 0),
            9 => ("amcell.transfer.data", &[], 3),
            10 => (
                ["amcell.transfer.credit", "amcell.job.introduce", "amcell.job.lost"]
                    [first as usize % 3],
                &[second],
                0,
            ),
            11 if first > 3 => ("amcell.job.abort", &[first.wrapping_add(second), second], 2),
            11 => return ("amcell.job.ask", cast_slice(&[first as u16, second as u16]).to_vec()),
            12 => ("amcell.splitc.acquire", &[0, first, second], 0),
            13 => ("amcell.splitc.release", &[0, first], 0),
            14 => ("amcell.splitc.hand-over", &[first, 0], 0),
            _ => {
                let number = [4, 4, 255, 1][self.byte() as usize % 4];
                let what = (self.byte() % 13) | (self.byte() % 3) << 8 | number << 16;
                let whose = (self.byte() % 2) << 24 | (1 + self.byte() % 2) << 32;
                ("amcell.splitc.access", &[what | whose, element | first << 32, second], 4)
            }
        };
        (name, self.message(head, most_words))
    }

    fn reply(&mut self) -> (&'static str, Vec<u8>) {
        match self.byte() % 8 {
            0 => ("amcell.job.answer", self.message(&[0, 1 << 32], 3)),
            1 => ("amcell.splitc.refused", vec![self.word() as u8, self.word() as u8]),
            2 => ("amcell.splitc.acquired", self.message(&[1, 0], 0)),
            3 => ("amcell.splitc.released", self.message(&[], 1)),
            _ => ("amcell.splitc.done", self.message(&[], 2)),
        }
    }
}

fn attack(mut endpoint: Endpoint, job: Job, stage: &Mutex<Stage>) {
    let victim = job.peer(&endpoint, 0).unwrap();
    let post = |endpoint: &mut Endpoint, name, bytes: &[u8]| {
        _ = endpoint.post(victim, RequestId::<[u8]>::named(name), bytes);
    };
    // Its share in allocating a plain region and a mapped one, and in the reduction that follows.
    for number in 0..2 {
        let length = stage.lock().unwrap().word().saturating_add(4);
        let head = header(number, 11, tag("amcell::splitc::allocate::Allocate", 72), 1);
        let terms = [tag("u64", 8), number, 0, 0, length, 1, 0, 0, 0];
        post(
            &mut endpoint,
            "amcell.job.piece",
            &packed(cast_slice(&[&head[..], &terms].concat()).to_vec()),
        );
        endpoint.poll_for(Duration::from_micros(100)).unwrap();
    }
    let opened = header(2, 3, tag("amcell::splitc::allocate::Opened", 1), 1);
    post(&mut endpoint, "amcell.job.piece", &packed([cast_slice(&opened), &[0_u8][..]].concat()));
    for _ in 0..100 {
        // A long pause lets the victim survey the job for a hang.
        let pause = if stage.lock().unwrap().byte() == 255 { 1_200_000 } else { 100 };
        endpoint.poll_for(Duration::from_micros(pause)).unwrap();
        let mut stage = stage.lock().unwrap();
        if stage.script.len() == 0 {
            break;
        }
        let (name, bytes) = stage.request();
        post(&mut endpoint, name, &bytes);
    }
}

/// Makes one call at the victim. `number` is that of its next collective.
fn call(
    endpoint: &mut Endpoint,
    (job, memory, region): (Job, Memory, Region<u64>),
    (choice, number): (usize, &mut u64),
    stage: &Mutex<Stage>,
) -> splitc::Result<()> {
    let (element, two) = (tag("u64", 8), &mut [0_u64; 2]);
    let signatures = [(0, tag("()", 0), 0), (3, element, 2), (7, element, 0), (12, element, 0)];
    if let Some(&(kind, element, count)) = signatures.get(choice) {
        stage.lock().unwrap().header = header(*number, kind, element, count);
        *number += 1;
    }
    match choice {
        0 => job.barrier(endpoint)?,
        1 => _ = job.start_all_reduce(endpoint, two.to_vec(), op::sum)?.wait(endpoint)?,
        2 => _ = job.gather(endpoint, 0, two)?,
        3 => _ = job.all_gather_parts(endpoint, two)?,
        4 => _ = job.receive::<u64>(endpoint, Match::Any, Match::Any)?,
        5 => _ = job.receive_into(endpoint, 1, 0, two)?,
        6 => drop(job.start_receive::<u64>(endpoint, 1, Match::Any, Vec::new())?),
        7 => drop(job.start_send(endpoint, 1, 0, vec![0_u8; 2500])?),
        8 => memory.read_slice(endpoint, region.at(1, 0), two)?,
        9 => _ = memory.fetch_add(endpoint, region.at(1, 3), 1)?,
        10 => memory.get_slice(endpoint, region.here(6), region.at(1, 0), 2)?,
        11 => memory.put(endpoint, region.at(1, 0), 1).and_then(|()| memory.sync(endpoint))?,
        12 => memory.store_sync(endpoint, 1)?,
        _ => {
            memory.lock(endpoint, Lock::new(1, 0))?;
            memory.unlock(endpoint, Lock::new(1, 0))?;
        }
    }
    Ok(())
}

fn suffer(mut endpoint: Endpoint, job: Job, memory: Memory, stage: &Mutex<Stage>) {
    job.set_hang_timeout(&mut endpoint, Some(Duration::from_millis(500))).unwrap();
    job.on_hang_report(&mut endpoint, |_| {}).unwrap();
    let region = memory.allocate::<u64>(&mut endpoint, 8);
    let (Ok(region), Ok(_)) = (region, memory.allocate_mapped::<u64>(&mut endpoint, 8)) else {
        return;
    };
    let mut number = 3;
    for _ in 0..12 {
        let choice = stage.lock().unwrap().byte() as usize % CALLS;
        let outcome = call(&mut endpoint, (job, memory, region), (choice, &mut number), stage);
        stage.lock().unwrap().successes[choice] += u32::from(outcome.is_ok());
        assert!(!outcome.is_err_and(|error| error.to_string().contains("panicked")));
    }
    _ = endpoint.wait().keep_returned().until(|context| job.check_ranks(context).is_err());
}

/// Has rank 1 follow `script` and then leave. Panics if rank 0 does, or if one of its calls outlasts
/// that. Returns how often each kind of call has succeeded.
pub fn play(script: &[u8]) -> [u32; CALLS] {
    let script = Vec::from(script).into_iter();
    let stage = Arc::new(Mutex::new(Stage { script, ..Stage::default() }));
    let (network, shared) = (Network::new(0, Faults::none()), Arc::clone(&stage));
    let is_victim = std::cell::Cell::new(true);
    let install = |builder: &mut Builder| {
        builder.max_message_bytes(2000);
        if is_victim.replace(false) {
            return Some(Memory::install(builder));
        }
        for name in ["amcell.splitc.access", "amcell.splitc.acquire", "amcell.splitc.release"] {
            let stage = Arc::clone(&stage);
            builder.on_request(RequestId::<[u8]>::named(name), move |request, _| {
                let (name, bytes) = stage.lock().unwrap().reply();
                request.reply(ReplyId::<[u8]>::named(name), &bytes);
            });
        }
        // The endpoint catches the panic of a handler, and returns the request that caused it.
        let stage = Arc::clone(&stage);
        builder.intercept_returned(move |_, returned| {
            stage.lock().unwrap().has_panicked |= matches!(returned.failure(), Failure::Panicked);
            true
        });
        None
    };
    let ends = Job::simulate(&network, 2, install, move |endpoint, job, memory| match memory {
        Some(memory) => suffer(endpoint, job, memory, &shared),
        None => attack(endpoint, job, &shared),
    });
    ends.unwrap();
    assert!(network.elapsed() < Duration::from_secs(200), "a call has outlasted the hostile rank");
    let stage = stage.lock().unwrap();
    assert!(!stage.has_panicked);
    stage.successes
}

#[test]
fn no_rank_breaks_another() {
    let (seeds, mut totals) = (crate::rig::seeds(0..1000), [0; CALLS]);
    for seed in seeds.clone() {
        let mut script = vec![0; 600];
        fastrand::Rng::with_seed(seed).fill(&mut script);
        let successes = std::panic::catch_unwind(|| play(&script));
        let successes = successes.unwrap_or_else(|_| panic!("script seed {seed}"));
        totals.iter_mut().zip(successes).for_each(|(total, count)| *total += count);
    }
    assert!(seeds.count() < 1000 || !totals.contains(&0), "{totals:?}");
}

#[test]
fn a_rank_that_ignores_its_credit_fails_the_receives() {
    let network = Network::new(0, Faults::none());
    let ends = Job::simulate(
        &network,
        2,
        |_| {},
        |mut endpoint, job, ()| {
            let (own, short) = (
                job.peer(&endpoint, job.rank())?,
                RequestId::<[u8]>::named("amcell.transfer.short"),
            );
            (0..80).try_for_each(|_| endpoint.request(own, short, &[0_u8; 16_000][..]))?;
            job.receive::<u8>(&mut endpoint, Match::Any, 1)
        },
    );
    assert!(ends.unwrap().into_iter().all(|it| it.unwrap_err().to_string().contains("its credit")));
}
