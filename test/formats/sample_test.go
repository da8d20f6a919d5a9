//go:build real

package formats_test

import (
	"archive/zip"
	"bytes"
	"crypto/rand"
	"encoding/json"
	"flag"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
)

var (
	samplePrefix = flag.String("keep", "", "save the samples as PREFIX.zip and PREFIX/SCENARIO.zip")
	writerBinary = flag.String("binary", "",
		"the absolute path of the binary that writes the samples (default: this checkout's)")
)

// saveSample returns the installation's directory, and archives it if -keep is set.
func (in *installation) saveSample(suffix string) fs.FS {
	sample, path := os.DirFS(in.directory), *samplePrefix+suffix
	if *samplePrefix != "" {
		var buffer bytes.Buffer
		archive := zip.NewWriter(&buffer)
		require.NoError(in, archive.AddFS(sample))
		require.NoError(in, archive.Close())
		require.NoError(in, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(in, os.WriteFile(path, buffer.Bytes(), 0o644))
	}
	return sample
}

func (in *installation) writeJSON(name string, value any) {
	text, err := json.Marshal(value)
	require.NoError(in, err)
	in.writeFile(name, text)
}

func (in *installation) copyFile(source, name string) {
	text, err := os.ReadFile(source)
	require.NoError(in, err)
	in.writeFile(name, text)
}

// forEachSample runs a subtest for each archive that matches pattern.
func forEachSample(t *testing.T, pattern string, test func(*testing.T, fs.FS)) {
	t.Parallel()
	files, err := filepath.Glob(pattern)
	require.NoError(t, err)
	require.NotEmpty(t, files)
	for _, file := range files {
		t.Run(strings.TrimPrefix(file, "testdata/"), func(t *testing.T) {
			sample, err := zip.OpenReader(file)
			require.NoError(t, err)
			t.Cleanup(func() { sample.Close() })
			test(t, sample)
		})
	}
}

// startCluster gives each cluster its own id, so that a loaded topic is a copy and not a recreated one.
func startCluster(t *testing.T, options ...kfake.Opt) *kfake.Cluster {
	cluster, err := kfake.NewCluster(append(options, kfake.NumBrokers(1), kfake.ClusterID(rand.Text()))...)
	require.NoError(t, err)
	t.Cleanup(cluster.Close)
	return cluster
}
