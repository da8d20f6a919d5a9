package formats_test

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// releasedChecksums has the SHA-256 of every released sample. Add lines to it, and never change one.
var releasedChecksums = map[string]string{
	"format-1.zip":                "bdc15ddb02fc3f341b13adf86868729116479c7825259f0ad1b901b753521081",
	"format-1/backtest.zip":       "138de3a964373974405aae2f0081d57e185fc846a275b07be2645857f47f4c33",
	"format-1/build.zip":          "d12d0c3f80d33ab35fc49edd26a0b919fabb57b9ca015d818f4d627969a9ec16",
	"format-1/expired.zip":        "1e48d8f00933dc0eafc19a4060ea67e5f0b25e851897b4986abc97858b834e9e",
	"format-1/map-exported.zip":   "01a01ae302910024d2f3416f9b10baf56c4f07370f145de847ec2e87250f8431",
	"format-1/map-sealed.zip":     "71dcc431f6cc9fe613a7e292a714a4685c4f14b6ca3c92a2230a70705f383d94",
	"format-1/match-exported.zip": "d0685c52ed022f83dd1d2b10917780a4ef3abe5d82be23457a68bb934538562f",
	"format-1/match-sealed.zip":   "cda8b8836b0d8fbfafeeb2af1d38012fbb5ea001ad19107122632c39344cddb9",
}

func TestReleasedSamplesAreUnchanged(t *testing.T) {
	samples, checksums := os.DirFS("testdata"), map[string]string{}
	require.NoError(t, fs.WalkDir(samples, ".", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".zip") || strings.HasPrefix(path, "unreleased") {
			return err
		}
		content, err := fs.ReadFile(samples, path)
		checksums[path] = fmt.Sprintf("%x", sha256.Sum256(content))
		return err
	}))
	require.Equal(t, releasedChecksums, checksums)
}
