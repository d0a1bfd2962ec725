//! LIKE patterns and Java's regular expressions, compiled and matched.
//!
//! As in Hive, each invalid UTF-8 sequence is matched as one replacement character.

use std::borrow::Cow;
use std::ops::Range;

use bstr::ByteSlice;
use hpipe_core::error::{Result, quote_value};
use hpipe_core::failure;
use memchr::memmem::Finder;
use regex_automata::meta::{Cache, Regex};
use regex_automata::util::pool::{Pool, PoolGuard};
use regex_automata::util::prefilter::Prefilter;
use regex_automata::util::primitives::NonMaxUsize;
use regex_automata::{Anchored, Input, MatchKind};

use crate::java_regex::{Translation, translate};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Syntax {
    Like,
    Java,
}

type CacheFactory = Box<dyn Fn() -> Cache + Send + Sync>;

/// The number of times that one search may backtrack.
const MAX_BACKTRACK_STEPS: usize = 10_000_000;

pub struct Pattern {
    engine: Engine,
    translation: Translation,
    /// The number of capture groups in the translated pattern, including the entire match.
    group_count: usize,
    /// Set if the pattern is only a substring search, such as `%text%`.
    substring_finder: Option<Finder<'static>>,
}

enum Engine {
    Automaton(Automaton),
    Backtracking(Box<fancy_regex::Regex>),
}

struct Automaton {
    regex: Regex,
    caches: Pool<Cache, CacheFactory>,
    /// Finds the offsets at which a match can start.
    prefilter: Option<Prefilter>,
}

enum Searcher<'p> {
    Automaton(&'p Automaton, PoolGuard<'p, Cache, CacheFactory>),
    Backtracking(&'p fancy_regex::Regex),
}

impl Pattern {
    pub fn new(source: &[u8], syntax: Syntax) -> Result<Self> {
        let pattern_error = |message: String| {
            failure!(
                "invalid pattern {}: {}",
                quote_value(source),
                message.rsplit("error: ").next().unwrap_or_default()
            )
        };
        let text = source.to_str_lossy();
        let translation = match syntax {
            Syntax::Like => Translation { pattern: translate_like_pattern(&text), ..Translation::default() },
            Syntax::Java => translate(&text).map_err(pattern_error)?,
        };
        if translation.needs_backtracking {
            let regex =
                fancy_regex::RegexBuilder::new(&translation.pattern).backtrack_limit(MAX_BACKTRACK_STEPS).build();
            let regex = Box::new(regex.map_err(|error| pattern_error(error.to_string()))?);
            let group_count = regex.captures_len();
            return Ok(Self { engine: Engine::Backtracking(regex), translation, group_count, substring_finder: None });
        }
        let hir = regex_syntax::parse(&translation.pattern).map_err(|error| pattern_error(error.to_string()))?;
        let regex = Regex::builder().build_from_hir(&hir).map_err(|error| pattern_error(error.to_string()))?;
        let substring_finder = match hir.kind() {
            regex_syntax::hir::HirKind::Literal(literal) if !text.contains(char::REPLACEMENT_CHARACTER) => {
                Some(Finder::new(&literal.0).into_owned())
            }
            _ => None,
        };
        let prefilter = Prefilter::from_hir_prefix(MatchKind::LeftmostFirst, &hir).filter(Prefilter::is_fast);
        let cache_regex = regex.clone();
        let caches = Pool::new(Box::new(move || cache_regex.create_cache()) as CacheFactory);
        let group_count = regex.captures_len();
        Ok(Self {
            engine: Engine::Automaton(Automaton { regex, caches, prefilter }),
            translation,
            group_count,
            substring_finder,
        })
    }

    /// Compiles the Java pattern `source` so that it matches only an entire string.
    pub fn for_entire_text(source: &str) -> Result<Self> {
        Self::new(source.as_bytes(), Syntax::Java)?;
        Self::new(format!(r"\A(?s:{source})\z").as_bytes(), Syntax::Java)
    }

    pub fn count_groups(&self) -> usize {
        self.translation.group_indices.len()
    }

    pub fn matcher(&self) -> Matcher<'_> {
        let searcher = match &self.engine {
            Engine::Automaton(automaton) => Searcher::Automaton(automaton, automaton.caches.get()),
            Engine::Backtracking(regex) => Searcher::Backtracking(regex),
        };
        Matcher { pattern: self, searcher, slots: vec![None; self.group_count * 2] }
    }
}

/// A pattern with one thread's scratch space.
pub struct Matcher<'p> {
    pattern: &'p Pattern,
    searcher: Searcher<'p>,
    /// The start and end offsets of each capture group in the last match.
    slots: Vec<Option<NonMaxUsize>>,
}

/// The byte ranges of one match and of its capture groups.
pub struct PatternMatch<'m> {
    pub range: Range<usize>,
    groups: &'m [Option<Range<usize>>],
}

impl PatternMatch<'_> {
    /// Returns `None` if the pattern has no group `index`, and `Some(None)` if that group did not participate in the
    /// match.
    pub fn get_group(&self, index: usize) -> Option<Option<Range<usize>>> {
        index.checked_sub(1).map_or(Some(Some(self.range.clone())), |group| self.groups.get(group).cloned())
    }
}

impl Matcher<'_> {
    #[inline]
    pub fn is_match(&mut self, text: &[u8]) -> Result<bool> {
        if let Some(finder) = &self.pattern.substring_finder {
            return Ok(finder.find(text).is_some());
        }
        let text = to_valid_utf8(text);
        match &mut self.searcher {
            Searcher::Automaton(automaton, cache) => {
                Ok(automaton.regex.search_half_with(cache, &Input::new(&*text).earliest(true)).is_some())
            }
            Searcher::Backtracking(_) => self.search(&text, 0),
        }
    }

    /// Returns capture `group` of the first match: empty text if there is no match, and `None` (NULL) if the group did
    /// not participate.
    pub fn extract<'a>(&mut self, text: &'a [u8], group: i64) -> Result<Option<&'a [u8]>> {
        let group = usize::try_from(group)
            .ok()
            .filter(|&group| group <= self.pattern.translation.group_indices.len())
            .ok_or_else(|| {
                hpipe_core::usage!("regexp_extract: the pattern has no group {group}; 0 is the whole match")
            })?;
        let valid_text = to_valid_utf8(text);
        if !self.search(&valid_text, 0)? {
            return Ok(Some(&[]));
        }
        let map_to_original = |offset: usize| {
            if let Cow::Owned(_) = valid_text { compute_original_offsets(text)[offset] } else { offset }
        };
        Ok(self.get_group_range(group).map(|range| &text[map_to_original(range.start)..map_to_original(range.end)]))
    }

    /// Returns the byte range of Java's capture `group` in the last match. A final line terminator that the translation
    /// of `$` consumed is excluded, as in Java.
    fn get_group_range(&self, group: usize) -> Option<Range<usize>> {
        let Translation { group_indices, terminator_groups, .. } = &self.pattern.translation;
        let get_slot_pair = |group: usize| Some((self.slots[2 * group]?.get(), self.slots[2 * group + 1]?.get()));
        let (start, end) = get_slot_pair(group.checked_sub(1).map_or(0, |group| group_indices[group]))?;
        let end = terminator_groups
            .iter()
            .filter_map(|&group| get_slot_pair(group))
            .fold(end, |end, (terminator_start, _)| end.min(terminator_start));
        Some(start.min(end)..end)
    }

    /// Calls `visit` for each match, in the order of Java's `Matcher.find`. Capture groups are provided only if
    /// `needs_groups`.
    #[inline(always)]
    pub fn for_each_match(
        &mut self,
        text: &[u8],
        needs_groups: bool,
        mut visit: impl FnMut(PatternMatch) -> Result<()>,
    ) -> Result<()> {
        if !needs_groups && let Some(finder) = &self.pattern.substring_finder {
            let mut visit =
                |start: usize| visit(PatternMatch { range: start..start + finder.needle().len(), groups: &[] });
            return match finder.needle() {
                &[byte] => hpipe_core::row::scan::find_positions(text, [byte]).try_for_each(visit),
                _ => finder.find_iter(text).try_for_each(&mut visit),
            };
        }
        let valid_text = to_valid_utf8(text);
        let mut start_offset = 0;
        let mut groups = Vec::new();
        let original_offsets: Option<Vec<usize>> =
            matches!(valid_text, Cow::Owned(_)).then(|| compute_original_offsets(text));
        let map_to_original = |range: Range<usize>| {
            original_offsets.as_ref().map_or(range.clone(), |offsets| offsets[range.start]..offsets[range.end])
        };
        let can_skip_captures = !needs_groups && self.pattern.translation.terminator_groups.is_empty();
        while start_offset <= valid_text.len() {
            let range = match &mut self.searcher {
                Searcher::Automaton(automaton, cache) if can_skip_captures => automaton
                    .regex
                    .search_with(cache, &Input::new(&*valid_text).range(start_offset..))
                    .map(|regex_match| regex_match.range()),
                _ => self.search(&valid_text, start_offset)?.then(|| self.get_group_range(0)).flatten(),
            };
            let Some(range) = range else { break };
            groups.clear();
            if needs_groups {
                groups.extend(
                    (1..=self.pattern.translation.group_indices.len())
                        .map(|group| self.get_group_range(group).map(map_to_original)),
                );
            }
            start_offset = range.end
                + if range.is_empty() { valid_text[range.end..].chars().next().map_or(1, char::len_utf8) } else { 0 };
            visit(PatternMatch { range: map_to_original(range), groups: &groups })?;
        }
        Ok(())
    }

    /// Appends the substrings between matches to `parts`. As in Java, an empty match at offset 0 produces no part.
    #[inline(always)]
    pub fn split<'a>(&mut self, text: &'a [u8], parts: &mut Vec<&'a [u8]>) -> Result<()> {
        let mut start = 0;
        self.for_each_match(text, false, |PatternMatch { range, .. }| {
            if range.end > 0 {
                parts.push(&text[start..range.start]);
            }
            start = range.end;
            Ok(())
        })?;
        parts.push(&text[start..]);
        Ok(())
    }

    /// Returns the text before and after the first match, or `(text, None)` if there is no match.
    pub fn split_once<'a>(&mut self, text: &'a [u8]) -> Result<(&'a [u8], Option<&'a [u8]>)> {
        let mut first_match = None;
        self.for_each_match(text, false, |PatternMatch { range, .. }| {
            first_match.get_or_insert(range);
            Ok(())
        })?;
        Ok(first_match.map_or((text, None), |first_match| (&text[..first_match.start], Some(&text[first_match.end..]))))
    }

    /// Searches the valid UTF-8 `text` from `start_offset`, and fills `slots`.
    fn search(&mut self, text: &[u8], start_offset: usize) -> Result<bool> {
        let regex = match &mut self.searcher {
            Searcher::Automaton(automaton, cache) => {
                return Ok(automaton.search(cache, text, start_offset, &mut self.slots));
            }
            Searcher::Backtracking(regex) => regex,
        };
        let valid_text = text.to_str_lossy();
        let captures = regex.captures_from_pos(&*valid_text, start_offset).map_err(|_| {
            failure!(
                "the pattern exceeds the limit of {MAX_BACKTRACK_STEPS} backtracking steps on {}",
                quote_value(text)
            )
        })?;
        for (slots, group) in self.slots.chunks_mut(2).zip(captures.iter().flat_map(|captures| captures.iter())) {
            slots[0] = group.and_then(|group| NonMaxUsize::new(group.start()));
            slots[1] = group.and_then(|group| NonMaxUsize::new(group.end()));
        }
        Ok(captures.is_some())
    }
}

impl Automaton {
    /// An anchored search captures groups in one pass and an unanchored one takes three, so an anchored search at the
    /// prefilter's first candidate is tried first.
    fn search(&self, cache: &mut Cache, text: &[u8], start_offset: usize, slots: &mut [Option<NonMaxUsize>]) -> bool {
        let mut input = Input::new(text).range(start_offset..);
        if let Some(prefilter) = &self.prefilter {
            let Some(candidate) = prefilter.find(text, input.get_span()) else { return false };
            input.set_start(candidate.start);
            if self.regex.search_slots_with(cache, &input.clone().anchored(Anchored::Yes), slots).is_some() {
                return true;
            }
        }
        self.regex.search_slots_with(cache, &input, slots).is_some()
    }
}

#[inline(always)]
fn to_valid_utf8(text: &[u8]) -> Cow<'_, [u8]> {
    let words = text.as_chunks().0.iter().chain(text.last_chunk());
    let high_bits = 0x8080_8080_8080_8080;
    let is_ascii = text.len() >= 8 && words.fold(0, |bits, &word| bits | u64::from_ne_bytes(word)) & high_bits == 0;
    if is_ascii || text.is_utf8() { Cow::Borrowed(text) } else { Cow::Owned(text.to_str_lossy().into_owned().into()) }
}

/// Maps each byte offset of `to_valid_utf8(text)`, and its end, to the offset of that character in `text`.
fn compute_original_offsets(text: &[u8]) -> Vec<usize> {
    text.char_indices()
        .flat_map(|(start, _, character)| std::iter::repeat_n(start, character.len_utf8()))
        .chain([text.len()])
        .collect()
}

fn translate_like_pattern(pattern: &str) -> String {
    const MATCH_ANY: &str = "(?s:.*)";
    let mut regex = String::new();
    let mut characters = pattern.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '%' => regex += MATCH_ANY,
            '_' => regex += "(?s:.)",
            '\\' if let Some(literal) = characters.next_if(|next| matches!(next, '%' | '_')) => regex.push(literal),
            _ => regex_syntax::escape_into(character.encode_utf8(&mut [0; 4]), &mut regex),
        }
    }
    // A leading `%` is translated by omitting `\A`, and a trailing one by omitting `\z`, so `%text%` becomes a
    // substring search.
    let regex = regex.strip_prefix(MATCH_ANY).map_or_else(|| format!(r"\A{regex}"), String::from);
    regex.strip_suffix(MATCH_ANY).map_or_else(|| format!(r"{regex}\z"), String::from)
}
