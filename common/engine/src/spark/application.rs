//! One `spark-submit` process, whose driver runs the stages that it receives over a Unix socket.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use hpipe_core::error::{Error, Result, ResultExt};
use hpipe_core::failure;
use hpipe_core::runtime::cleanup::Guard;
use hpipe_core::runtime::process::{Process, describe_failure};
use hpipe_core::runtime::stats::{TOOL_NAME, write_stderr};
use hpipe_storage::store;
use serde::{Deserialize, Serialize};

const DRIVER_SCRIPT: &str = include_str!("driver.py");
const LOG_FILE: &str = "spark.log";

pub struct Application {
    connection: BufReader<UnixStream>,
    spark_submit: Process,
    /// The files that Spark distributes to executors. The first is this executable.
    distributed_files: Vec<PathBuf>,
    directory: PathBuf,
    /// Deletes `directory` when dropped.
    _directory_guard: Guard,
}

#[derive(Serialize)]
struct Request<'a> {
    #[serde(rename = "orders")]
    stage_directory: &'a Path,
    #[serde(rename = "tasks")]
    task_count: usize,
    #[serde(rename = "shipped")]
    distributed_files: &'a [PathBuf],
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Reply {
    /// For each task, the name of the attempt that Spark accepted, and its stderr.
    Attempts(Vec<(String, String)>),
    Failure(String),
}

fn find_spark_submit() -> Result<PathBuf> {
    let spark_bin_directory = std::env::var_os("SPARK_HOME").map(|home| Path::new(&home).join("bin"));
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut candidates = spark_bin_directory
        .into_iter()
        .chain(std::env::split_paths(&path))
        .map(|directory| directory.join("spark-submit"));
    candidates.find(|program| program.metadata().is_ok_and(|metadata| metadata.is_file())).ok_or_else(|| {
        failure!("--engine spark needs spark-submit, on PATH or under SPARK_HOME; `pip install pyspark` provides it")
    })
}

/// Waits for `spark_submit` to exit, prints the last lines of its log, and returns the error to report.
fn report_driver_exit(spark_submit: &mut Process, directory: &Path) -> Error {
    const MAX_LOG_LINES: usize = 20;
    let exit_description =
        spark_submit.wait().ok().and_then(describe_failure).unwrap_or("exited before the job finished".into());
    let log = String::from_utf8_lossy_owned(fs::read(directory.join(LOG_FILE)).unwrap_or_default());
    let lines: Vec<&str> = log.lines().filter(|line| !line.starts_with("\tat ") && !line.contains(" INFO ")).collect();
    for line in &lines[lines.len().saturating_sub(MAX_LOG_LINES)..] {
        write_stderr(format!("{line}\n").as_bytes());
    }
    failure!("spark-submit {exit_description}, and nothing was published")
}

impl Application {
    pub fn start(arguments: &[String]) -> Result<Self> {
        let mut command = Command::new(find_spark_submit()?);
        let (directory, directory_guard) = store::create_temporary_directory(&std::env::temp_dir(), true)?;
        let error_context = directory.display();
        let driver_path = directory.join("driver.py");
        let socket_path = directory.join("socket");
        fs::write(&driver_path, DRIVER_SCRIPT).context(&error_context)?;
        let log = File::create(directory.join(LOG_FILE)).context(&error_context)?;
        let listener = UnixListener::bind(&socket_path).context(&error_context)?;
        let tool_name = TOOL_NAME.get().map_or("hjob", String::as_str);
        command.args(["--name", tool_name]).args(arguments).arg(driver_path).arg(socket_path);
        let mut spark_submit =
            Process::start(command.stdin(Stdio::null()).stdout(log.try_clone().context(&error_context)?).stderr(log))?;
        listener.set_nonblocking(true).context(&error_context)?;
        let connection = loop {
            match listener.accept() {
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error).context(&error_context),
                Err(_) if spark_submit.has_exited() => return Err(report_driver_exit(&mut spark_submit, &directory)),
                Err(_) => std::thread::sleep(Duration::from_millis(20)),
                Ok((connection, _)) => break connection,
            }
        };
        connection.set_nonblocking(false).context(&error_context)?;
        let mut application = Self {
            connection: BufReader::new(connection),
            spark_submit,
            distributed_files: Vec::new(),
            directory,
            _directory_guard: directory_guard,
        };
        // The copy has the tool's name, which selects the tool that runs the tasks.
        let executable = std::env::current_exe().context("cannot find the path of this executable")?;
        application.distribute_file_as(&executable, tool_name.into())?;
        Ok(application)
    }

    /// Distributes `file` to the executors, and returns its name there. Spark parses file names as URIs, so the file is
    /// copied to a name without special characters.
    pub fn distribute_file(&mut self, file: &Path) -> Result<PathBuf> {
        self.distribute_file_as(file, format!("hpipe-file-{}", self.distributed_files.len()).into())
    }

    fn distribute_file_as(&mut self, file: &Path, name: PathBuf) -> Result<PathBuf> {
        fs::copy(file, self.directory.join(&name)).context(file.display())?;
        self.distributed_files.push(self.directory.join(&name));
        Ok(name)
    }

    /// Runs a stage, and returns the names of the attempts that Spark accepted, in task order.
    pub fn run_stage(&mut self, stage_directory: &Path, task_count: usize) -> Result<Vec<String>> {
        let request =
            serde_json::to_string(&Request { stage_directory, task_count, distributed_files: &self.distributed_files })
                .context(stage_directory.display())?;
        let mut reply = String::new();
        let io_result =
            writeln!(self.connection.get_mut(), "{request}").and_then(|()| self.connection.read_line(&mut reply));
        match io_result.ok().and_then(|_| serde_json::from_str(&reply).ok()) {
            Some(Reply::Attempts(attempts)) => {
                for (_, stderr) in &attempts {
                    write_stderr(stderr.as_bytes());
                }
                Ok(attempts.into_iter().map(|(name, _)| name).collect())
            }
            // The stderr of the failed task has the same diagnostic that the local engine would print.
            Some(Reply::Failure(stderr)) => {
                write_stderr(stderr.as_bytes());
                Err(failure!("the job failed on Spark, and nothing was published"))
            }
            None => Err(report_driver_exit(&mut self.spark_submit, &self.directory)),
        }
    }
}

/// Closes the connection and waits for the driver to exit, so that Spark releases its executors.
impl Drop for Application {
    fn drop(&mut self) {
        if self.connection.get_ref().shutdown(std::net::Shutdown::Both).is_ok() {
            drop(self.spark_submit.wait());
        }
    }
}
