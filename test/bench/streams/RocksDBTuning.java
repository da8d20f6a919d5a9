import java.util.Map;
import org.apache.kafka.streams.state.RocksDBConfigSetter;
import org.rocksdb.BlockBasedTableConfig;
import org.rocksdb.BloomFilter;
import org.rocksdb.Cache;
import org.rocksdb.CompressionType;
import org.rocksdb.Filter;
import org.rocksdb.LRUCache;
import org.rocksdb.Options;

/** Tunes the stores for point reads, most of which are for absent keys. */
public final class RocksDBTuning implements RocksDBConfigSetter {
    private static final Cache SHARED_BLOCK_CACHE = new LRUCache(128 << 20);

    private final Filter bloomFilter = new BloomFilter(10);

    @Override
    public void setConfig(String storeName, Options options, Map<String, Object> settings) {
        BlockBasedTableConfig tableConfig = (BlockBasedTableConfig) options.tableFormatConfig();
        options.setTableFormatConfig(tableConfig.setBlockCache(SHARED_BLOCK_CACHE).setFilterPolicy(bloomFilter));
        options.setMemtablePrefixBloomSizeRatio(0.05);
        options.setMemtableWholeKeyFiltering(true);
        options.setCompressionType(CompressionType.NO_COMPRESSION);
    }

    @Override
    public void close(String storeName, Options options) {
        bloomFilter.close();
    }
}
