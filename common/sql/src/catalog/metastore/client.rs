//! Calls a metastore over Thrift's binary protocol. It uses only the methods that Hive 2.3 and Hive 4 both have.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use hpipe_core::error::{Error, Result};
use hpipe_core::runtime::lock;
use hpipe_core::{failure, usage};
use hpipe_storage::store::hadoop_config::get_hadoop_user;
use thrift::protocol::{
    TBinaryInputProtocol, TBinaryOutputProtocol, TInputProtocol, TMessageIdentifier, TMessageType, TOutputProtocol,
    TType,
};

use super::thrift_value::{Struct, Value};
use crate::catalog::ObjectName;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The first call does no work, so its timeout detects a server that does not speak this protocol.
const GREETING_TIMEOUT: Duration = Duration::from_secs(30);
/// The default of Hive's `hive.metastore.client.socket.timeout`.
const RESPONSE_TIMEOUT: Duration = Duration::from_mins(10);
/// A connection that has been idle for longer is replaced, since a firewall or a restart may have closed it.
const MAX_IDLE_TIME: Duration = Duration::from_secs(10);
const MAX_CHANGE_ATTEMPTS: usize = 3;
/// The number of partitions in one request, as in Hive's `hive.metastore.batch.retrieve.max`.
pub const PAGE_SIZE: usize = 300;

pub struct Client {
    /// The `host:port` of each server, in the order in which they are tried.
    addresses: Vec<String>,
    connection: Mutex<Option<Connection>>,
}

struct Connection {
    address: String,
    stream: BufReader<TcpStream>,
    last_use: Instant,
}

/// An exception that a method declares: its position in the `throws` clause, and its message.
struct Exception(i16, Error);

impl Connection {
    fn open(address: &str) -> Result<Self> {
        let connect = || {
            let mut result = Err(io::Error::other("the host has no address"));
            for socket_address in address.to_socket_addrs()? {
                result = result.or_else(|_| TcpStream::connect_timeout(&socket_address, CONNECT_TIMEOUT));
            }
            let stream = result?;
            stream.set_nodelay(true)?;
            stream.set_write_timeout(Some(GREETING_TIMEOUT))?;
            io::Result::Ok(stream)
        };
        let stream = connect().map_err(|error| failure!("the metastore at {address} cannot be reached: {error}"))?;
        let mut connection = Self { address: address.into(), stream: BufReader::new(stream), last_use: Instant::now() };
        // The server then creates and deletes directories as this user.
        let arguments = vec![get_hadoop_user().into(), Vec::<String>::new().into()];
        let greeting = connection.exchange("set_ugi", arguments, GREETING_TIMEOUT);
        greeting.map_err(|error| error.hint("a metastore with SASL or TLS is not supported"))?;
        Ok(connection)
    }

    /// Returns the struct of the response.
    fn exchange(&mut self, method: &str, arguments: Vec<Value>, timeout: Duration) -> Result<Value> {
        let exchange = || {
            let mut request = Vec::new();
            let mut output = TBinaryOutputProtocol::new(&mut request, true);
            output.write_message_begin(&TMessageIdentifier::new(method, TMessageType::Call, 0))?;
            Value::Struct(Struct((1..).zip(arguments).collect())).write(&mut output)?;
            self.stream.get_ref().set_read_timeout(Some(timeout))?;
            self.stream.get_ref().write_all(&request)?;
            let mut input = TBinaryInputProtocol::new(&mut self.stream, true);
            let message_type = input.read_message_begin()?.message_type;
            thrift::Result::Ok((message_type, Value::read(&mut input, TType::Struct, 0)?))
        };
        let reason = match exchange() {
            Ok((TMessageType::Reply, response)) => {
                self.last_use = Instant::now();
                return Ok(response);
            }
            Ok((_, exception)) => exception.as_struct().get_text(1),
            Err(thrift::Error::Transport(error)) => error.message,
            Err(thrift::Error::Protocol(error)) => error.message,
            Err(error) => error.to_string(),
        };
        Err(failure!(
            "the call {method} to the metastore at {} failed, but may have been applied: {reason}",
            self.address
        ))
    }
}

impl Client {
    /// `urls` are separated by commas. No connection is opened before the first call.
    pub fn new(urls: &str) -> Result<Self> {
        let parse_url = |url: &str| match url.trim().strip_prefix("thrift://").map(|rest| rest.trim_end_matches('/')) {
            Some(address) if address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok()) => {
                Ok(address.into())
            }
            _ => Err(usage!("expected a metastore as thrift://HOST:PORT, not {url:?}")),
        };
        Ok(Self { addresses: urls.split(',').map(parse_url).collect::<Result<_>>()?, connection: Mutex::default() })
    }

    /// A request with no response is never repeated, because it may have taken effect.
    fn try_call(&self, method: &str, arguments: Vec<Value>) -> Result<Result<Value, Exception>> {
        let mut idle_connection = lock(&self.connection);
        let mut connection =
            match idle_connection.take().filter(|connection| connection.last_use.elapsed() < MAX_IDLE_TIME) {
                Some(connection) => connection,
                None => {
                    let mut result = Connection::open(&self.addresses[0]);
                    for address in &self.addresses[1..] {
                        result = result.or_else(|_| Connection::open(address));
                    }
                    result?
                }
            };
        let response = connection.exchange(method, arguments, RESPONSE_TIMEOUT)?;
        *idle_connection = Some(connection);
        let Value::Struct(Struct(mut fields)) = response else { unreachable!("a response is read as a struct") };
        Ok(match fields.pop_first() {
            None => Ok(Value::Struct(Struct::default())),
            Some((0, result)) => Ok(result),
            Some((position, exception)) => {
                let message = exception.as_struct().get_text(1);
                Err(Exception(
                    position,
                    failure!("the metastore rejected {method}: {}", message.lines().next().unwrap_or_default()),
                ))
            }
        })
    }

    pub fn call(&self, method: &str, arguments: Vec<Value>) -> Result<Value> {
        self.try_call(method, arguments)?.map_err(|Exception(_, error)| error)
    }

    /// Like `call`, for a change that the server rolls back if it reports an exception. The call is then repeated, since
    /// the cause may be a conflict with another client in the server's database, such as a deadlock.
    fn call_with_retries(&self, method: &str, arguments: Vec<Value>) -> Result<()> {
        for _ in 1..MAX_CHANGE_ATTEMPTS {
            if self.try_call(method, arguments.clone())?.is_ok() {
                return Ok(());
            }
        }
        self.call(method, arguments).map(drop)
    }

    /// Like `call`, but returns `None` for the exception at `exception_position` in the method's `throws` clause.
    pub fn call_unless(&self, exception_position: i16, method: &str, arguments: Vec<Value>) -> Result<Option<Value>> {
        match self.try_call(method, arguments)? {
            Err(Exception(position, _)) if position == exception_position => Ok(None),
            result => result.map(Some).map_err(|Exception(_, error)| error),
        }
    }

    /// Calls a `method` whose first arguments are the database and the name of a table.
    pub fn call_for_table(&self, method: &str, name: &ObjectName, arguments: Vec<Value>) -> Result<Value> {
        self.call(method, prepend_table_name(name, arguments))
    }

    pub fn find_table(&self, name: &ObjectName) -> Result<Option<Struct>> {
        const NO_SUCH_OBJECT: i16 = 2;
        let result = self.call_unless(NO_SUCH_OBJECT, "get_table_req", vec![build_table_request(name).into()])?;
        Ok(result.map(|result| result.as_struct().get_struct(1).clone()))
    }

    pub fn alter_table(&self, name: &ObjectName, table: Struct, cascades: bool) -> Result<()> {
        let arguments = prepend_table_name(name, vec![table.into(), build_context(cascades)]);
        self.call_with_retries("alter_table_with_environment_context", arguments)
    }

    pub fn alter_partitions(&self, name: &ObjectName, partitions: &[Struct]) -> Result<()> {
        partitions.chunks(PAGE_SIZE).try_for_each(|page| {
            let arguments = vec![page.to_vec().into(), build_context(false)];
            self.call_with_retries("alter_partitions_with_environment_context", prepend_table_name(name, arguments))
        })
    }

    /// Adds all of `partitions` that do not exist, atomically.
    pub fn add_partitions(&self, name: &ObjectName, partitions: Vec<Struct>) -> Result<()> {
        let (if_not_exists, needs_result) = (true, false);
        let request = build_table_request(name).with(3, partitions).with(4, if_not_exists).with(5, needs_result);
        // The server fails if another client adds one of them during the call, and skips it in the next one.
        self.call_with_retries("add_partitions_req", vec![request.into()])
    }

    pub fn drop_partitions(&self, name: &ObjectName, partition_names: Vec<String>, deletes_files: bool) -> Result<()> {
        let (if_exists, needs_result) = (true, false);
        let selection = Struct::default().with(1, partition_names);
        let request = build_table_request(name)
            .with(3, selection)
            .with(4, deletes_files)
            .with(5, if_exists)
            .with(8, needs_result);
        self.call("drop_partitions_req", vec![request.into()]).map(drop)
    }
}

fn prepend_table_name(name: &ObjectName, arguments: Vec<Value>) -> Vec<Value> {
    [vec![name.database.clone().into(), name.name.clone().into()], arguments].concat()
}

fn build_table_request(name: &ObjectName) -> Struct {
    Struct::default().with(1, name.database.clone()).with(2, name.name.clone())
}

/// Builds the `EnvironmentContext` of a change, with which the server computes no statistics.
fn build_context(cascades: bool) -> Value {
    let properties = [("DO_NOT_UPDATE_STATS", true), ("CASCADE", cascades)];
    Struct::default().with(1, BTreeMap::from(properties.map(|(name, value)| (name.into(), value.to_string())))).into()
}
