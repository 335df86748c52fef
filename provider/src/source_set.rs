//! Sources whose completions are needed although nobody may read their queues.

use std::sync::{Arc, Mutex};

use crate::boundary::lock;
use crate::queue::Queue;
use crate::source::Source;

/// Each source with the queue that its entries go to.
#[derive(Default)]
pub struct SourceSet(Mutex<Vec<(Arc<Source>, Arc<Queue>)>>);

impl SourceSet {
    pub fn insert(&self, source: &Arc<Source>, queue: &Arc<Queue>) {
        self.remove(source);
        lock(&self.0).push((Arc::clone(source), Arc::clone(queue)));
    }

    pub fn remove(&self, source: &Arc<Source>) {
        lock(&self.0).retain(|(other, _)| !Arc::ptr_eq(other, source));
    }

    pub fn for_each(&self, mut action: impl FnMut(&Source, &Queue)) {
        lock(&self.0).iter().for_each(|(source, queue)| action(source, queue));
    }
}
