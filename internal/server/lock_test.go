package server

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestLockDataDirectoryIsExclusivePerStatefulRole(t *testing.T) {
	directory := t.TempDir()
	unlockMatch, err := LockDataDirectory(directory, []string{"proxy", "match"})
	require.NoError(t, err)

	_, err = LockDataDirectory(directory, nil)
	require.ErrorContains(t, err, "another process runs match with the state directory "+directory)

	unlockMap, err := LockDataDirectory(directory, []string{"proxy", "map"})
	require.NoError(t, err, "the failed call must have released its lock for map")
	unlockMap()
	unlockMatch()

	unlockAll, err := LockDataDirectory(directory, nil)
	require.NoError(t, err)
	unlockAll()
}

func TestLockDataDirectoryIgnoresIOErrors(t *testing.T) {
	directory := t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(directory, "map.lock"), 0o700))
	unlock, err := LockDataDirectory(directory, nil)
	require.NoError(t, err)
	unlock()
}
