//! What is left of a mapping once only a few ranges of it are needed.

use std::ops::Range;

use rustix::io::Result;
use rustix::mm::Advice;
use rustix::param::page_size;

use super::Pages;

/// Counts the ranges that lie on each page of a mapping, and gives back a page that has none.
pub(crate) struct Remnant {
    ranges: Vec<u32>,
    /// How a page is freed.
    advice: Advice,
    pages_kept: usize,
}

fn pages_under(range: &Range<usize>) -> Range<usize> {
    range.start / page_size()..range.end.div_ceil(page_size())
}

impl Remnant {
    fn count(pages: &Pages, kept: &[Range<usize>], advice: Advice) -> Self {
        let mut ranges = vec![0; pages.len().div_ceil(page_size())];
        (kept.iter().flat_map(pages_under)).for_each(|page| ranges[page] += 1);
        Self {
            pages_kept: ranges.iter().filter(|count| **count > 0).count(),
            ranges,
            advice,
        }
    }

    /// Frees all but the pages under `kept`, which may be written meanwhile. If the mapping
    /// `is_file`, the file must not be sealed against writing.
    ///
    /// # Safety
    ///
    /// Nothing outside `kept` is used again.
    pub(super) unsafe fn in_place(pages: &Pages, kept: &[Range<usize>], is_file: bool) -> Self {
        let advice = match is_file {
            true => Advice::LinuxRemove,
            false => Advice::LinuxDontNeed,
        };
        let remnant = Self::count(pages, kept, advice);
        pages.forbid_huge_pages();
        // SAFETY: the caller's promise.
        unsafe { remnant.free(pages, 0..remnant.ranges.len()) };
        remnant
    }

    /// Puts private memory with a copy of `kept` in the mapping's place. That is the only way to
    /// let go of a sealed file, and those who read meanwhile notice nothing.
    ///
    /// # Safety
    ///
    /// `kept` lie in the mapping and are never written again, and nothing else in it is used again.
    /// Nor are their old pages written again, since a device may still be reading those.
    pub(crate) unsafe fn copied(pages: &Pages, kept: &[Range<usize>]) -> Result<Self> {
        let copy = Pages::sparse(pages.len())?;
        for range in kept {
            // SAFETY: the range lies in both mappings, and the new one is nobody else's.
            unsafe {
                let from = pages.as_ptr().add(range.start);
                from.copy_to_nonoverlapping(copy.as_ptr().add(range.start), range.len());
            }
        }
        // SAFETY: every byte that is still used is the same in both.
        unsafe { pages.replace(copy) }?;
        Ok(Self::count(pages, kept, Advice::LinuxDontNeed))
    }

    /// The bytes that are still mapped to memory.
    pub(super) fn len(&self) -> usize {
        self.pages_kept * page_size()
    }

    /// # Safety
    ///
    /// `pages` is this remnant's mapping. `range` was kept, and its holder is done with it.
    pub(crate) unsafe fn release(&mut self, pages: &Pages, range: Range<usize>) {
        for count in &mut self.ranges[pages_under(&range)] {
            *count -= 1;
            self.pages_kept -= usize::from(*count == 0);
        }
        // SAFETY: the caller's promise.
        unsafe { self.free(pages, pages_under(&range)) };
    }

    /// Frees the pages `among` that no range lies on, which nothing may use.
    unsafe fn free(&self, pages: &Pages, among: Range<usize>) {
        let mut start = among.start * page_size();
        for run in self.ranges[among].chunk_by(|a, b| (*a == 0) == (*b == 0)) {
            let len = run.len() * page_size();
            if run[0] == 0 {
                // SAFETY: these pages are the mapping's, and unused. If this fails they only stay.
                let _ = unsafe {
                    rustix::mm::madvise(pages.as_ptr().add(start).cast(), len, self.advice)
                };
            }
            start += len;
        }
    }
}
