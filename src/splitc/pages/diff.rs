//! The bytes of a page that a rank has changed.
//!
//! A diff is the page's number in 8 bytes, a count in 4, and so many changes. Each is a word's place in the page
//! in 2 bytes, a byte with a bit for each of the word's bytes that has changed, and the new word.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

type Change = [u8; 11];

/// Adds the diff between a `page` and its `twin` to `message`, unless they are the same.
pub(super) fn write(message: &mut Vec<u8>, number: usize, page: &[AtomicU64], twin: &[u64]) {
    let start = message.len();
    message.extend((number as u64).to_le_bytes());
    message.extend([0; 4]);
    for (place, (new, old)) in page.iter().zip(twin).enumerate() {
        let new = new.load(Relaxed);
        if new != *old {
            let differences = (new ^ old).to_le_bytes().into_iter().enumerate();
            let mask = differences.fold(0, |mask, (at, byte)| mask | u8::from(byte != 0) << at);
            let mut change: Change = [mask; 11];
            change[..2].copy_from_slice(&(place as u16).to_le_bytes());
            change[3..].copy_from_slice(&new.to_le_bytes());
            message.extend(change);
        }
    }
    match (message.len() - start - 12) / size_of::<Change>() {
        0 => message.truncate(start),
        count => message[start + 8..][..4].copy_from_slice(&(count as u32).to_le_bytes()),
    }
}

/// Takes the first diff off a `message`, and returns its page's number and its changes.
pub(super) fn read<'a>(message: &mut &'a [u8]) -> Option<(usize, &'a [Change])> {
    let (number, rest) = message.split_first_chunk()?;
    let (count, rest) = rest.split_first_chunk()?;
    let bytes = (u32::from_le_bytes(*count) as usize).checked_mul(size_of::<Change>())?;
    let changes;
    (changes, *message) = rest.split_at_checked(bytes)?;
    Some((usize::try_from(u64::from_le_bytes(*number)).ok()?, changes.as_chunks().0))
}

/// Makes the `changes`, and leaves every other byte to whoever is writing it meanwhile.
pub(super) fn apply(page: &[AtomicU64], changes: &[Change]) {
    for &[low, high, mask, ref new @ ..] in changes {
        let Some(word) = page.get(usize::from(u16::from_le_bytes([low, high]))) else { continue };
        let new = u64::from_le_bytes(*new);
        if mask == u8::MAX {
            word.store(new, Relaxed);
        } else {
            let bits = u64::from_le_bytes(std::array::from_fn(|at| (mask >> at & 1) * u8::MAX));
            _ = word.fetch_update(Relaxed, Relaxed, |old| Some(old & !bits | new & bits));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page_of(bytes: &[u8]) -> Vec<AtomicU64> {
        bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word).into()).collect()
    }

    fn words_of(page: &[AtomicU64]) -> Vec<u64> {
        page.iter().map(|word| word.load(Relaxed)).collect()
    }

    #[test]
    fn writers_of_different_bytes_lose_none() {
        for seed in 0..100 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let old = Vec::from_iter((0..512).map(|_| rng.u8(..)));
            let (mut all, mut copies) = (old.clone(), vec![old.clone(); 3]);
            let mut writer = 0;
            for at in 0..512 {
                writer = if rng.u64(..=seed) == 0 { rng.usize(..4) } else { writer };
                if let Some(copy) = copies.get_mut(writer) {
                    copy[at] = rng.u8(..);
                    all[at] = copy[at];
                }
            }
            let (home, mut message) = (page_of(&old), Vec::new());
            copies.iter().for_each(|it| write(&mut message, 7, &page_of(it), &words_of(&home)));
            let mut rest = &message[..];
            while let Some((number, changes)) = read(&mut rest) {
                assert!(number == 7 && !changes.is_empty());
                apply(&home, changes);
            }
            assert!(rest.is_empty());
            assert_eq!(words_of(&home), words_of(&page_of(&all)));
        }
    }

    #[test]
    fn any_message_is_read_to_its_end_or_refused() {
        let (mut rng, page) = (fastrand::Rng::with_seed(1), page_of(&[0; 64]));
        for _ in 0..100_000 {
            let message =
                Vec::from_iter((0..rng.u8(..)).map(|_| [0, 0, 0, 0, 0, 1, 255][rng.usize(..7)]));
            let mut rest = &message[..];
            while let Some((_, changes)) = read(&mut rest) {
                apply(&page, changes);
            }
        }
        assert!(words_of(&page).iter().any(|&word| word != 0));
    }
}
