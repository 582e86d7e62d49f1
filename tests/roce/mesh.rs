//! `mesh` on Soft-RoCE.

use crate::{guest::on, probe};

#[test]
#[ignore = "needs the guest"]
fn a_mesh_runs_between_the_three_hosts() {
    let rank = |rank: u8| probe::start(&mut on(rank + 1, &format!("mesh --rank {rank} --ranks 3 -C 200")));
    let [first, others @ ..] = [0, 1, 2].map(rank);
    let mesh = first.finish().report(0).mesh.unwrap();
    assert_eq!(mesh.lost, [[None, Some(0), Some(0)], [Some(0), None, Some(0)], [Some(0), Some(0), None]]);
    others.into_iter().for_each(|rank| assert_eq!(rank.finish().expect(0).stdout, ""));
}
