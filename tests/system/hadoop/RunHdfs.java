import java.io.File;
import java.io.OutputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FsShell;
import org.apache.hadoop.hdfs.DistributedFileSystem;
import org.apache.hadoop.hdfs.MiniDFSCluster;

/**
 * Runs a NameNode and three DataNodes on loopback, in the directory that the argument names. It writes the file `url`
 * when they are ready. It then runs each command that appears as the file `command`, and deletes that file.
 */
public class RunHdfs {
  public static void main(String[] arguments) throws Exception {
    Path directory = Path.of(arguments[0]);
    Configuration configuration = new Configuration();
    configuration.set("dfs.blocksize", System.getenv().getOrDefault("HDFS_BLOCK_SIZE", "1m"));
    configuration.setInt("dfs.replication", 2);
    configuration.setBoolean("dfs.namenode.redundancy.considerLoad", false);
    MiniDFSCluster cluster =
        new MiniDFSCluster.Builder(configuration, new File(arguments[0], "storage")).numDataNodes(3).build();
    cluster.waitActive();
    String url = "hdfs://127.0.0.1:" + cluster.getNameNodePort();
    Configuration clientConfiguration = new Configuration(false);
    clientConfiguration.set("fs.defaultFS", url);
    try (OutputStream file = Files.newOutputStream(directory.resolve("core-site.xml"))) {
      clientConfiguration.writeXml(file);
    }
    Files.writeString(directory.resolve("url"), url);

    DistributedFileSystem fileSystem = cluster.getFileSystem();
    MiniDFSCluster.DataNodeProperties stoppedNode = null;
    for (Path command = directory.resolve("command"); ; Thread.sleep(20)) {
      if (!Files.exists(command)) {
        continue;
      }
      String[] words = Files.readString(command).split(" ");
      switch (words[0]) {
        case "stop-datanode" -> stoppedNode = cluster.stopDataNode(0);
        case "start-datanode" -> {
          cluster.restartDataNode(stoppedNode, true);
          cluster.waitActive();
        }
        case "set-space-quota" ->
            fileSystem.setQuota(new org.apache.hadoop.fs.Path(words[1]), Long.MAX_VALUE, Long.parseLong(words[2]));
        default -> new FsShell(fileSystem.getConf()).run(words);
      }
      Files.delete(command);
    }
  }
}
