//! A map that is quickest with one entry, which is all that a blocking receive needs.

use std::collections::BTreeMap;

pub(super) struct Table<K, V> {
    /// An entry that came when there was no other.
    lone: Option<(K, V)>,
    rest: BTreeMap<K, V>,
}

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self { lone: None, rest: BTreeMap::new() }
    }
}

impl<K: Ord + Copy, V> Table<K, V> {
    #[inline]
    pub fn len(&self) -> usize {
        self.rest.len() + usize::from(self.lone.is_some())
    }

    #[inline]
    pub fn insert(&mut self, key: K, value: V) {
        match self.lone {
            None => self.lone = Some((key, value)),
            Some(_) => _ = self.rest.insert(key, value),
        }
    }

    #[inline]
    pub fn get(&self, key: &K) -> Option<&V> {
        match &self.lone {
            Some((known, value)) if known == key => Some(value),
            _ => self.rest.get(key),
        }
    }

    #[inline]
    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        match &mut self.lone {
            Some((known, value)) if known == key => Some(value),
            _ => self.rest.get_mut(key),
        }
    }

    #[inline]
    pub fn remove(&mut self, key: &K) -> Option<V> {
        match self.lone.take_if(|(known, _)| known == key) {
            Some((_, value)) => Some(value),
            None => self.rest.remove(key),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.lone.iter().map(|(key, value)| (key, value)).chain(&self.rest)
    }
}
