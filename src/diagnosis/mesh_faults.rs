//! Says what a mesh's faulty pairs have in common.

use std::{collections::BTreeMap, time::Duration};

use super::{Code, Finding};
use crate::{
    measure::median,
    model::Lid,
    report::{
        mesh::{Matrix, Mesh, Suspect},
        units::{self, names},
    },
};

/// A suspect must account for this share of the faults, and is convincing if this share of its own pairs is faulty.
const MOST: f64 = 0.9;
/// Otherwise it must be this unlikely that scattered faults would gather on any suspect so.
const CHANCE: f64 = 0.01;
/// In a shorter blast, one pause of a thread would pass for a slow link.
const SHORTEST_TIMED_BLAST: Duration = Duration::from_millis(100);

/// The rank of the sender, and of the receiver.
type Pair = (u32, u32);

/// Sets the mesh's suspects, and puts them into words. `sending` is how long the blasts took together.
pub fn locate(mesh: &mut Mesh, faulty: &[Pair], sending: Duration) -> Vec<Finding> {
    let measured: Vec<_> = cells(mesh, &mesh.lost).map(|(pair, _)| pair).collect();
    let (narrow, mut findings) = narrow_links(mesh);
    let slow_link =
        |suspect: Suspect| suspect.rank().filter(|rank| narrow.contains(rank)).map(|rank| Suspect::SlowLink { rank });
    let mut suspects: Vec<_> =
        best_fits(mesh, &measured, faulty).into_iter().map(|found| slow_link(found).unwrap_or(found)).collect();
    suspects.dedup();
    let share = format!("{} of {}", units::count(faulty.len() as u64), units::plural(measured.len() as u64, "pair"));
    if let Some(first) = suspects.first() {
        let all: Vec<_> = suspects.iter().map(|suspect| suspect.describe(mesh)).collect();
        let message =
            format!("{share} failed, and they point at {}", names(all).replacen(", ", ", or ", suspects.len() - 1));
        findings.insert(0, first.finding(message).fatal());
    } else if !faulty.is_empty() {
        let advice = "Look at what all pairs share: the spines, the SM, and a load that the receivers cannot take.";
        let message = format!("{share} failed, with no one sender, receiver, link or leaf switch in common");
        findings.insert(0, Code::FaultsScattered.finding(message, advice));
    } else if sending / if mesh.all_at_once { 1 } else { mesh.senders.len() as u32 } >= SHORTEST_TIMED_BLAST {
        let slow = best_fits(mesh, &measured, &slow_pairs(mesh)).into_iter().filter_map(Suspect::rank);
        suspects.extend(slow.map(|rank| Suspect::SlowLink { rank }));
        findings.extend(suspects.iter().map(|suspect| {
            let message =
                format!("the pairs that ran at under half the usual rate point at {}", suspect.describe(mesh));
            suspect.finding(message)
        }));
    }
    if suspects.is_empty() && faulty.is_empty() {
        suspects.extend(narrow.into_iter().map(|rank| Suspect::SlowLink { rank }));
    }
    mesh.suspects = suspects;
    findings
}

fn cells<'a>(mesh: &'a Mesh, matrix: &'a Matrix) -> impl Iterator<Item = (Pair, u64)> {
    let row = |(&sender, row): (&'a u32, &'a Vec<Option<u64>>)| {
        (0..).zip(row).filter_map(move |(receiver, cell)| Some(((sender, receiver), (*cell)?)))
    };
    mesh.senders.iter().zip(matrix).flat_map(row)
}

fn slow_pairs(mesh: &Mesh) -> Vec<Pair> {
    let rates = || cells(mesh, &mesh.messages_per_s);
    let usual = median(&mut rates().map(|(_, rate)| rate as f64).collect::<Vec<_>>()).unwrap_or_default();
    rates().filter(|&(_, rate)| (rate as f64) < usual / 2.0).map(|(pair, _)| pair).collect()
}

/// The ranks whose ports run below the median rate.
fn narrow_links(mesh: &Mesh) -> (Vec<u32>, Vec<Finding>) {
    let rates = || mesh.ranks.iter().filter_map(|rank| Some((rank.rank, rank.link_rate_bits_per_s? as f64)));
    let usual = median(&mut rates().map(|(_, rate)| rate).collect::<Vec<_>>()).unwrap_or_default();
    let narrow: Vec<_> = rates().filter(|&(_, rate)| rate < usual).collect();
    let each = narrow.iter().map(|&(rank, rate)| format!("{} at {}", mesh.rank_name(rank), units::bit_rate(rate)));
    let message = format!("most links are faster than that of {}", names(each));
    let finding = narrow.first().map(|&(rank, _)| Suspect::SlowLink { rank }.finding(message));
    (narrow.into_iter().map(|(rank, _)| rank).collect(), finding.into_iter().collect())
}

/// The convincing suspects that account for the faults with the fewest pairs.
fn best_fits(mesh: &Mesh, measured: &[Pair], faulty: &[Pair]) -> Vec<Suspect> {
    let (sizes, covered) = (count_by_suspect(mesh, measured), count_by_suspect(mesh, faulty));
    let convinces = |(suspect, &faults): (&Suspect, &usize)| {
        let (size, elsewhere) = (sizes[suspect], faulty.len() - faults);
        let chance = sizes.len() as f64 * (size as f64 / measured.len() as f64).powf(faults as f64 - elsewhere as f64);
        let explains = faults as f64 >= MOST * faulty.len() as f64 && size < measured.len();
        (explains && (faults as f64 >= MOST * size as f64 || chance < CHANCE)).then_some((size, *suspect))
    };
    let fits: Vec<_> = covered.iter().filter_map(convinces).collect();
    let smallest = fits.iter().map(|&(size, _)| size).min();
    let mut best: Vec<_> =
        fits.into_iter().filter(|&(size, _)| Some(size) == smallest).map(|(_, suspect)| suspect).collect();
    // A link or a leaf that has no other pairs than one rank's says no more than that rank.
    if best.iter().any(|suspect| matches!(suspect, Suspect::Sender { .. } | Suspect::Receiver { .. })) {
        best.retain(|suspect| !matches!(suspect, Suspect::Link { .. }));
    }
    best
}

fn count_by_suspect(mesh: &Mesh, pairs: &[Pair]) -> BTreeMap<Suspect, usize> {
    let (mut sent, mut received) = (vec![0; mesh.ranks.len()], vec![0; mesh.ranks.len()]);
    let mut leaves = BTreeMap::<Lid, usize>::new();
    for &(sender, receiver) in pairs {
        sent[sender as usize] += 1;
        received[receiver as usize] += 1;
        let [from, to] = [sender, receiver].map(|rank| mesh.ranks[rank as usize].leaf_lid);
        for leaf in from.into_iter().chain(to.filter(|_| to != from)) {
            *leaves.entry(leaf).or_default() += 1;
        }
    }
    let of_ranks = (0..).zip(sent.into_iter().zip(received)).flat_map(|(rank, (sent, received))| {
        [
            (Suspect::Sender { rank }, sent),
            (Suspect::Receiver { rank }, received),
            (Suspect::Link { rank }, sent + received),
        ]
    });
    let of_leaves = leaves.into_iter().map(|(lid, count)| (Suspect::Leaf { lid }, count));
    of_ranks.chain(of_leaves).filter(|&(_, count)| count > 0).collect()
}

impl Suspect {
    fn rank(self) -> Option<u32> {
        match self {
            Self::Sender { rank } | Self::Receiver { rank } | Self::Link { rank } | Self::SlowLink { rank } => {
                Some(rank)
            }
            Self::Leaf { .. } => None,
        }
    }

    fn describe(self, mesh: &Mesh) -> String {
        match self {
            Self::Sender { rank } => format!("one sender, {}", mesh.rank_name(rank)),
            Self::Receiver { rank } => format!("one receiver, {}", mesh.rank_name(rank)),
            Self::Link { rank } => format!("one link, to and from {}", mesh.rank_name(rank)),
            Self::SlowLink { rank } => format!("one slow link, that of {}", mesh.rank_name(rank)),
            Self::Leaf { lid } => format!("one leaf switch, LID {lid}"),
        }
    }

    fn finding(self, message: String) -> Finding {
        let test = "Run `mcast-probe doctor` there, and test it alone with send and recv, with --snapshot switch.";
        let cable = "Check its cable, and its width and speed with `ibstat` or `ethtool`.";
        let spines = "Check that switch's links to the spines, and run `mcast-probe send --trace` across it.";
        match self {
            Self::Sender { .. } => Code::FaultAtSender.finding(message, test),
            Self::Receiver { .. } => Code::FaultAtReceiver.finding(message, test),
            Self::Link { .. } => Code::FaultAtLink.finding(message, test),
            Self::SlowLink { .. } => Code::SlowLink.finding(message, cable),
            Self::Leaf { .. } => Code::FaultAtLeaf.finding(message, spines),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{model::Port, report::mesh::Rank};

    /// Sixteen ranks on four leaves, with these faults, and a link of rank 9 that runs at `rate`.
    fn suspects(is_faulty: impl Fn(u32, u32) -> bool, rate: u64) -> Vec<Suspect> {
        let rank = |rank: u32| Rank {
            rank,
            port: Some(Port::example(rank as u8)),
            link_rate_bits_per_s: Some(if rank == 9 { rate } else { 100 }),
            leaf_lid: Some(Lid(rank as u16 / 4)),
        };
        let matrix = |value: &dyn Fn(u32) -> u64| {
            (0..16).map(|from| (0..16).map(|to| (from != to).then(|| value(from))).collect()).collect::<Vec<_>>()
        };
        let mut mesh = Mesh {
            all_at_once: false,
            ranks: (0..16).map(rank).collect(),
            senders: (0..16).collect(),
            never_heard: Vec::new(),
            expected: Vec::new(),
            lost: matrix(&|_| 0),
            join_to_ready_us: matrix(&|_| 1),
            probe_gap_us: 1,
            messages_per_s: matrix(&|from| if from == 2 && rate == 101 { 400 } else { 1000 }),
            deliveries_truncated: false,
            suspects: Vec::new(),
        };
        let faulty: Vec<_> =
            cells(&mesh, &mesh.lost).map(|cell| cell.0).filter(|&(from, to)| is_faulty(from, to)).collect();
        let findings = locate(&mut mesh, &faulty, Duration::from_secs(16));
        assert_eq!(findings.is_empty(), faulty.is_empty() && mesh.suspects.is_empty());
        mesh.suspects
    }

    #[test]
    fn the_smallest_thing_that_the_faults_share_is_named() {
        assert_eq!(suspects(|_, to| to == 5, 100), [Suspect::Receiver { rank: 5 }]);
        assert_eq!(suspects(|from, to| to == 5 && from % 3 == 0, 100), [Suspect::Receiver { rank: 5 }]);
        assert_eq!(suspects(|from, to| from == 5 || (from, to) == (1, 2), 100), [Suspect::Sender { rank: 5 }]);
        assert_eq!(suspects(|from, to| from == 5 || to == 5, 100), [Suspect::Link { rank: 5 }]);
        assert_eq!(suspects(|from, to| (from / 4 == 2) != (to / 4 == 2), 100), [Suspect::Leaf { lid: Lid(2) }]);
        assert_eq!(suspects(|_, to| to == 9, 25), [Suspect::SlowLink { rank: 9 }]);
    }

    #[test]
    fn a_slow_link_is_named_without_loss() {
        assert_eq!(suspects(|_, _| false, 25), [Suspect::SlowLink { rank: 9 }]);
        assert_eq!(suspects(|_, _| false, 101), [Suspect::SlowLink { rank: 2 }]);
    }

    #[test]
    fn scattered_faults_accuse_nobody() {
        assert_eq!(suspects(|_, _| false, 100), []);
        assert_eq!(suspects(|_, _| true, 100), []);
        assert_eq!(suspects(|from, to| (from, to) == (1, 2), 100), []);
        assert_eq!(suspects(|from, to| (from * 7 + to * 3) % 5 == 0, 100), []);
    }
}
