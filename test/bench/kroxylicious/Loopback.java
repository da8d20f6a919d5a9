import io.kroxylicious.proxy.plugin.Plugin;
import io.kroxylicious.proxy.service.ClusterNetworkAddressConfigProvider;
import io.kroxylicious.proxy.service.ClusterNetworkAddressConfigProviderService;
import io.kroxylicious.proxy.service.HostPort;
import java.util.Optional;
import java.util.Set;

/**
 * Binds a bootstrap port, and the next port for broker 1, on loopback. The built-in providers bind every
 * interface.
 */
@Plugin(configType = Loopback.Config.class)
public final class Loopback implements ClusterNetworkAddressConfigProviderService<Loopback.Config> {
    private static final String HOST = "127.0.0.1";

    public record Config(int port) {}

    @Override
    public ClusterNetworkAddressConfigProvider build(Config config) {
        return new ClusterNetworkAddressConfigProvider() {
            @Override
            public HostPort getClusterBootstrapAddress() {
                return new HostPort(HOST, config.port());
            }

            @Override
            public HostPort getBrokerAddress(int id) {
                return new HostPort(HOST, config.port() + id);
            }

            @Override
            public Optional<String> getBindAddress() {
                return Optional.of(HOST);
            }

            @Override
            public Set<Integer> getExclusivePorts() {
                return Set.of(config.port(), config.port() + 1);
            }
        };
    }
}
