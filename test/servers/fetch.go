package servers

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/stretchr/testify/require"
)

const slf4jVersion = "2.0.20"

// installInstructions is keyed by the name of an external program.
var installInstructions = map[string]string{
	"java":               "install a JDK, version 25 or later",
	"javac":              "install a JDK, version 25 or later",
	"mvn":                "install Apache Maven 3.10 or later, which fetches Kafka",
	"micromamba":         "install micromamba, which fetches MySQL",
	"kcat":               "install the kcat package",
	"prometheus":         "install Prometheus",
	"promtool":           "install Prometheus, which includes it",
	"lintian":            "install the lintian package",
	"systemd-analyze":    "install the systemd package",
	"python3":            "install Python 3.15 or later with its venv module",
	"mariadbd":           "install MariaDB's server (on Debian, mariadb-server-core) and add its sbin directory to PATH",
	"mariadb-install-db": "install MariaDB's server (on Debian, mariadb-server-core and mariadb-client-core)",
}

// NewCommand is like exec.Command, but fails t with installation instructions if program is not on PATH.
func NewCommand(t T, program string, args ...string) *exec.Cmd {
	t.Helper()
	cmd := exec.Command(program, args...)
	if cmd.Err != nil {
		t.Errorf("%s is not on PATH: %s", program, installInstructions[program])
		t.FailNow()
	}
	return cmd
}

// MustRun runs cmd to completion, and fails t with its output if the exit code is not 0.
func MustRun(t T, cmd *exec.Cmd) {
	t.Helper()
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s\n%s", cmd, output)
}

// ensureCacheDirectory returns the cache directory called name, and calls populate if it is not complete. It is
// populated at its final path, because a conda environment cannot be moved; a marker file records completion.
func ensureCacheDirectory(t T, name string, populate func(dir string)) string {
	t.Helper()
	cacheRoot, err := os.UserCacheDir()
	require.NoError(t, err)
	dir := filepath.Join(cacheRoot, "tallygate", name)
	require.NoError(t, os.MkdirAll(filepath.Dir(dir), 0o755))

	lock, err := os.Create(dir + ".lock")
	require.NoError(t, err)
	defer lock.Close()
	require.NoError(t, syscall.Flock(int(lock.Fd()), syscall.LOCK_EX))

	marker := filepath.Join(dir, ".complete")
	if _, err := os.Stat(marker); err != nil {
		t.Logf("fetching %s", dir)
		require.NoError(t, os.RemoveAll(dir))
		populate(dir)
		require.NoError(t, os.WriteFile(marker, nil, 0o644))
	}
	return dir
}

// FetchCondaPackages installs packages from conda-forge, each written name=version, in the cache directory called
// name. It returns the environment's bin directory.
func FetchCondaPackages(t T, name string, packages ...string) string {
	t.Helper()
	return filepath.Join(ensureCacheDirectory(t, name, func(dir string) {
		args := []string{"create", "--yes", "--quiet", "--prefix", dir, "--override-channels", "--channel", "conda-forge"}
		MustRun(t, NewCommand(t, "micromamba", append(args, packages...)...))
	}), "bin")
}

// FetchClasspath returns a Java class path with the Maven artifacts at coordinates (group:artifact:version), their
// runtime dependencies, and a logger that writes to stderr.
func FetchClasspath(t T, coordinates ...string) string {
	t.Helper()
	var dependencies strings.Builder
	loggers := []string{"org.slf4j:slf4j-api:" + slf4jVersion, "org.slf4j:slf4j-simple:" + slf4jVersion}
	for _, coordinate := range append(coordinates, loggers...) {
		parts := strings.Split(coordinate, ":")
		require.Len(t, parts, 3, "coordinate %q is not group:artifact:version", coordinate)
		fmt.Fprintf(&dependencies,
			"<dependency><groupId>%s</groupId><artifactId>%s</artifactId><version>%s</version></dependency>",
			parts[0], parts[1], parts[2])
	}
	pom := `<project><modelVersion>4.0.0</modelVersion>
<groupId>tallygate</groupId><artifactId>jars</artifactId><version>1</version>
<dependencies>` + dependencies.String() + `</dependencies></project>`

	sum := sha256.Sum256([]byte(pom))
	dir := ensureCacheDirectory(t, fmt.Sprintf("jars-%x", sum[:6]), func(dir string) {
		// prependGroupId prevents a file name collision between artifacts that differ only in their group.
		MustRun(t, NewCommand(t, "mvn", "--batch-mode", "--quiet", "--file", WriteFile(t, "pom.xml", pom),
			"org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy-dependencies",
			"-DincludeScope=runtime", "-Dmdep.prependGroupId", "-DoutputDirectory="+dir))
	})
	return filepath.Join(dir, "*")
}

// CompileJava compiles source files and returns classpath with their classes added.
func CompileJava(t T, classpath string, sources ...string) string {
	t.Helper()
	classes := t.TempDir()
	args := append([]string{"--release", "25", "-cp", classpath, "-d", classes}, sources...)
	MustRun(t, NewCommand(t, "javac", args...))
	return classes + string(os.PathListSeparator) + classpath
}

// WriteFile writes content to a file in a new temporary directory, and returns the file's path.
func WriteFile(t T, name, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}
