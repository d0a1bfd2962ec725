import java.net.InetAddress;
import java.net.ServerSocket;
import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.hive.conf.HiveConf;
import org.apache.thrift.TProcessor;
import org.apache.thrift.server.TThreadPoolServer;
import org.apache.thrift.transport.TServerSocket;
import org.apache.thrift.transport.TTransportFactory;

/**
 * Serves the metastore of the Hive on the class path, 2.3 or 4, with Derby in memory. Hive's own server would listen on
 * every interface. The arguments are the file to write its URL to when it is ready, and the warehouse's URL.
 */
public class RunMetastore {
  private static final String PACKAGE = "org.apache.hadoop.hive.metastore.";

  public static void main(String[] arguments) throws Exception {
    HiveConf configuration = new HiveConf();
    configuration.set("javax.jdo.option.ConnectionURL", "jdbc:derby:memory:meta;create=true");
    configuration.set("datanucleus.schema.autoCreateAll", "true");
    configuration.set("hive.metastore.schema.verification", "false");
    configuration.set("hive.metastore.warehouse.dir", arguments[1]);
    Object handler;
    String transportFactory;
    try {
      Object baseHandler =
          Class.forName(PACKAGE + "HMSHandler").getConstructor(String.class, Configuration.class).newInstance("test", configuration);
      handler =
          Class.forName(PACKAGE + "HMSHandlerProxyFactory")
              .getMethod("getProxy", Configuration.class, Class.forName(PACKAGE + "IHMSHandler"), boolean.class)
              .invoke(null, configuration, baseHandler, false);
      transportFactory = PACKAGE + "security.TUGIContainingTransport$Factory";
    } catch (ClassNotFoundException missingInHive2) {
      // Spark's jars do not have the default connection pool.
      configuration.set("datanucleus.connectionPoolingType", "DBCP");
      Object baseHandler =
          Class.forName(PACKAGE + "HiveMetaStore$HMSHandler").getConstructor(String.class, HiveConf.class).newInstance("test", configuration);
      handler =
          Class.forName(PACKAGE + "RetryingHMSHandler")
              .getMethod("getProxy", HiveConf.class, Class.forName(PACKAGE + "IHMSHandler"), boolean.class)
              .invoke(null, configuration, baseHandler, false);
      transportFactory = "org.apache.hadoop.hive.thrift.TUGIContainingTransport$Factory";
    }
    ServerSocket socket = new ServerSocket(0, 50, InetAddress.getLoopbackAddress());
    TThreadPoolServer server =
        new TThreadPoolServer(
            new TThreadPoolServer.Args(new TServerSocket(socket))
                .processor((TProcessor) Class.forName(PACKAGE + "TUGIBasedProcessor").getConstructors()[0].newInstance(handler))
                .transportFactory((TTransportFactory) Class.forName(transportFactory).getConstructor().newInstance()));
    Files.writeString(Path.of(arguments[0]), "thrift://127.0.0.1:" + socket.getLocalPort());
    server.serve();
  }
}
