//! An ordered map that keeps one entry inline. A program that makes only blocking calls seldom has more,
//! and so does not search a tree.

use std::collections::BTreeMap;

pub(crate) struct SmallMap<K, V> {
    /// The inline entry. Its key can be anywhere in the order.
    lone: Option<(K, V)>,
    rest: BTreeMap<K, V>,
}

impl<K, V> Default for SmallMap<K, V> {
    fn default() -> Self {
        Self { lone: None, rest: BTreeMap::new() }
    }
}

impl<K: Ord + Copy, V> SmallMap<K, V> {
    #[inline]
    pub fn len(&self) -> usize {
        self.rest.len() + usize::from(self.lone.is_some())
    }

    #[inline]
    pub fn insert(&mut self, key: K, value: V) {
        debug_assert!(self.get(&key).is_none(), "no key is used twice");
        match self.lone {
            None => self.lone = Some((key, value)),
            Some(_) => _ = self.rest.insert(key, value),
        }
    }

    #[inline]
    pub fn get(&self, key: &K) -> Option<&V> {
        match &self.lone {
            Some((known, value)) if known == key => Some(value),
            _ if self.is_inline() => None,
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
    pub fn get_or_insert_with(&mut self, key: K, make: impl FnOnce() -> V) -> &mut V {
        if self.get(&key).is_none() {
            self.insert(key, make());
        }
        self.get_mut(&key).expect("it is there now")
    }

    #[inline]
    pub fn remove(&mut self, key: &K) -> Option<V> {
        match self.lone.take_if(|(known, _)| known == key) {
            Some((_, value)) => Some(value),
            None => self.rest.remove(key),
        }
    }

    /// Whether the tree is empty, so that there is no entry but perhaps the inline one.
    #[inline]
    pub fn is_inline(&self) -> bool {
        self.rest.is_empty()
    }

    #[inline]
    pub fn inline(&self) -> Option<(&K, &V)> {
        self.lone.as_ref().map(|(key, value)| (key, value))
    }

    /// The least key that is not below `start`.
    #[inline]
    pub fn first_key_from(&self, start: K) -> Option<K> {
        let lone = self.lone.as_ref().map(|(key, _)| *key).filter(|key| *key >= start);
        if self.is_inline() {
            return lone;
        }
        lone.into_iter().chain(self.rest.range(start..).next().map(|(key, _)| *key)).min()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.inline().into_iter().chain(&self.rest)
    }
}
