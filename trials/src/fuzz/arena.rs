//! Memory for a NIC, where any access that it was not granted is a segmentation fault.

#![allow(unsafe_code)]

use std::cell::RefCell;

use rustix::mm::{MprotectFlags, mprotect};
use tagwire_emulator::EmulatedDevice;
use tagwire_hal::{Access, Device, Pages, Span};

struct Plot {
    iova: u64,
    /// With a forbidden page at each end.
    pages: Pages,
    len: usize,
    access: Option<Access>,
}

/// It owns the NIC, which goes before its memory.
pub(super) struct Arena {
    pub(super) device: EmulatedDevice,
    plots: Plots,
}

/// Making and protecting a plot takes five system calls, so the next input gets these again.
struct Plots(Vec<Plot>);

const MOST_SPARE: usize = 64;

thread_local! {
    static SPARE: RefCell<Vec<Plot>> = RefCell::default();
}

impl Drop for Plots {
    fn drop(&mut self) {
        SPARE.with_borrow_mut(|spare| {
            spare.extend(self.0.drain(..).filter(|plot| plot.access.is_some()));
            spare.drain(..spare.len().saturating_sub(MOST_SPARE));
        });
    }
}

fn protect(span: Span<'_>, flags: MprotectFlags) {
    // SAFETY: these are whole pages of a plot, under no reference. A fault on them is the point.
    unsafe { mprotect(span.start().as_ptr().cast(), span.size(), flags) }.expect("mprotect");
}

impl Plot {
    /// `len` zeros, in whole pages.
    fn new(len: usize, access: Access) -> Self {
        let fits = |plot: &Self| (plot.len, plot.access) == (len, Some(access));
        let spare = SPARE.with_borrow_mut(|spare| Some(spare.remove(spare.iter().position(fits)?)));
        if let Some(plot) = spare {
            (access == Access::ReadWrite).then(|| plot.span().write(0, &vec![0; len]));
            return plot;
        }
        let pages = Pages::zeroed(len + 2 * rustix::param::page_size()).expect("memory");
        let plot = Self { iova: 0, pages, len, access: Some(access) };
        let mut flags = MprotectFlags::READ;
        flags.set(MprotectFlags::WRITE, access == Access::ReadWrite);
        protect(plot.pages.span(), MprotectFlags::empty());
        protect(plot.span(), flags);
        plot
    }

    fn span(&self) -> Span<'_> {
        self.pages.span().part(rustix::param::page_size(), self.len)
    }
}

impl Arena {
    pub(super) fn new(device: EmulatedDevice) -> Self {
        Self { device, plots: Plots(Vec::new()) }
    }

    /// Maps at least `len` zeros, and gives their IOVA.
    pub(super) fn map(&mut self, len: usize, access: Access) -> u64 {
        let len = len.next_multiple_of(rustix::param::page_size());
        let mut plot = Plot::new(len, access);
        // SAFETY: the arena keeps the pages, with this access, until they are unmapped or the NIC is gone.
        plot.iova = unsafe { self.device.map(plot.span().start(), len, access) }.expect("no limit");
        self.plots.0.push(plot);
        self.plots.0[self.plots.0.len() - 1].iova
    }

    /// Takes a plot away, whatever is in it. `choice` is any number.
    pub(super) fn unmap(&mut self, choice: usize) {
        let count = self.plots.0.len();
        let plot = &mut self.plots.0[choice % count];
        if plot.access.take().is_some() {
            self.device.unmap(plot.iova, plot.len);
            protect(plot.span(), MprotectFlags::empty());
        }
    }

    /// The start and the length of a plot. `choice` is any number.
    pub(super) fn plot(&self, choice: usize) -> (u64, usize) {
        let plot = &self.plots.0[choice % self.plots.0.len()];
        (plot.iova, plot.len)
    }

    fn span(&self, iova: u64, len: usize) -> Option<Span<'_>> {
        let holds =
            |plot: &&Plot| plot.iova <= iova && iova + len as u64 <= plot.iova + plot.len as u64;
        let plot = self
            .plots
            .0
            .iter()
            .find(holds)
            .filter(|plot| plot.access == Some(Access::ReadWrite))?;
        Some(plot.span().part((iova - plot.iova) as usize, len))
    }

    /// Does nothing unless the place is writable.
    pub(super) fn write(&self, iova: u64, bytes: &[u8]) {
        self.span(iova, bytes.len()).inspect(|span| span.write(0, bytes));
    }

    pub(super) fn read<const N: usize>(&self, iova: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.span(iova, N)?.read(0, &mut bytes);
        Some(bytes)
    }
}
