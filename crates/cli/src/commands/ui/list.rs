//! A list with a cursor that stays on its item.

use std::ops::Range;

pub struct List<T> {
    pub items: Vec<T>,
    pub cursor: Option<usize>,
    /// The first item on the screen.
    pub top: usize,
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self { items: Vec::new(), cursor: None, top: 0 }
    }
}

impl<T> List<T> {
    pub fn selected(&self) -> Option<&T> {
        self.items.get(self.cursor?)
    }

    /// With no cursor, any move goes to the first item.
    pub fn advance(&mut self, by: isize) {
        let wanted = self.cursor.map_or(0, |at| at.saturating_add_signed(by));
        self.cursor = self.items.len().checked_sub(1).map(|last| wanted.min(last));
    }

    /// Adds at the end. Past `limit` the oldest goes that is not under the cursor; returns whether.
    pub fn push_within(&mut self, limit: usize, item: T) -> bool {
        self.items.push(item);
        if self.items.len() <= limit {
            return false;
        }
        let gone = usize::from(self.cursor == Some(0));
        self.items.remove(gone);
        for place in self.cursor.iter_mut().chain([&mut self.top]).filter(|at| **at > gone) {
            *place -= 1;
        }
        true
    }

    /// The items to show in so many rows. It scrolls only as far as the cursor needs.
    pub fn window(&mut self, rows: usize) -> Range<usize> {
        self.top = self.top.min(self.items.len().saturating_sub(rows));
        if let Some(at) = self.cursor {
            self.top = self.top.max((at + 1).saturating_sub(rows)).min(at);
        }
        self.top..self.items.len().min(self.top + rows)
    }
}
