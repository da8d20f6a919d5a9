import io.kroxylicious.proxy.KafkaProxy;
import io.kroxylicious.proxy.config.ConfigParser;
import io.kroxylicious.proxy.internal.config.Features;

/** Runs Kroxylicious with the YAML configuration in its argument. */
public final class Launch {
    static void main(String[] args) {
        var parser = new ConfigParser();
        var proxy = new KafkaProxy(parser, parser.parseConfiguration(args[0]), Features.defaultFeatures()).startup();
        IO.println("serving");
        proxy.block();
    }
}
