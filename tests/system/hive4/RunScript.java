import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import org.apache.hadoop.hive.conf.HiveConf;
import org.apache.hadoop.hive.ql.DriverFactory;
import org.apache.hadoop.hive.ql.IDriver;
import org.apache.hadoop.hive.ql.processors.SetProcessor;
import org.apache.hadoop.hive.ql.session.SessionState;

/** Runs a script on an embedded Hive. A statement ends with a semicolon at the end of a line. */
public class RunScript {
  public static void main(String[] arguments) throws Exception {
    HiveConf configuration = new HiveConf(SessionState.class);
    for (String name : System.getProperties().stringPropertyNames()) {
      if (name.startsWith("conf.")) {
        configuration.set(name.substring("conf.".length()), System.getProperty(name));
      }
    }
    SessionState.start(configuration);
    int status = 0;
    for (String text : Files.readString(Path.of(arguments[0])).split(";\\s*\n")) {
      String statement = text.strip();
      try {
        runStatement(statement, configuration);
      } catch (Exception error) {
        System.out.println("ERROR " + String.valueOf(error.getMessage()).lines().findFirst().orElse(""));
        status = 1;
      }
    }
    System.exit(status);
  }

  private static void runStatement(String statement, HiveConf configuration) throws Exception {
    if (statement.regionMatches(true, 0, "set ", 0, 4)) {
      new SetProcessor().run(statement.substring(4));
      return;
    }
    try (IDriver driver = DriverFactory.newDriver(configuration)) {
      driver.run(statement);
      List<String> rows = new ArrayList<>();
      while (driver.getResults(rows)) {
        rows.forEach(System.out::println);
        rows.clear();
      }
    }
  }
}
