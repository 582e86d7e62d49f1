//! A process's place in its job, as its launcher's environment gives it.

use anyhow::{Context, Result};

struct Launcher {
    rank: &'static str,
    ranks: &'static str,
    /// What tells this job from every other, and is the same in all its processes.
    job: &'static [&'static str],
}

/// An MPI launcher comes first, because inside a Slurm allocation its processes inherit Slurm's variables too.
/// SLURM_NTASKS is not used: a batch script has it, and is no step.
const LAUNCHERS: [Launcher; 3] = [
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        ranks: "OMPI_COMM_WORLD_SIZE",
        job: &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
    },
    Launcher { rank: "PMI_RANK", ranks: "PMI_SIZE", job: &["PMI_JOBID", "SLURM_JOB_ID"] },
    Launcher { rank: "SLURM_PROCID", ranks: "SLURM_STEP_NUM_TASKS", job: &["SLURM_JOB_ID", "SLURM_STEP_ID"] },
];

#[derive(Debug, PartialEq, Eq)]
pub struct JobRank {
    pub rank: u32,
    pub ranks: u32,
    /// Empty when the launcher names no job.
    pub job: String,
}

pub fn place(variable: impl Fn(&str) -> Option<String>) -> Result<JobRank> {
    let is_set = |launcher: &&Launcher| variable(launcher.rank).and(variable(launcher.ranks)).is_some();
    let launcher = LAUNCHERS.iter().find(is_set);
    let launcher =
        launcher.context("no launcher has set a rank; start mesh with srun or mpirun, or give --rank and --ranks")?;
    let number =
        |name| variable(name).and_then(|text| text.parse().ok()).with_context(|| format!("{name} is not a number"));
    let job = launcher.job.iter().filter_map(|name| variable(name)).collect::<Vec<_>>().join(".");
    Ok(JobRank { rank: number(launcher.rank)?, ranks: number(launcher.ranks)?, job })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place_in(environment: &str) -> Result<JobRank> {
        place(|name| environment.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into())))
    }

    #[test]
    fn the_innermost_launcher_counts() {
        let batch = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8";
        assert!(place_in(batch).is_err());
        let step = format!("{batch} SLURM_STEP_ID=2 SLURM_STEP_NUM_TASKS=4");
        assert_eq!(place_in(&step).unwrap(), JobRank { rank: 0, ranks: 4, job: "7.2".into() });
        assert_eq!(
            place_in(&format!("{step} PMI_RANK=5 PMI_SIZE=6")).unwrap(),
            JobRank { rank: 5, ranks: 6, job: "7".into() }
        );
        let open_mpi = format!("{step} OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=8 PMIX_NAMESPACE=99");
        assert_eq!(place_in(&open_mpi).unwrap(), JobRank { rank: 3, ranks: 8, job: "99".into() });
    }
}
