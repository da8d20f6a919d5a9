//go:build real

package deploy_test

import (
	"debug/elf"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/tools/go/packages"

	"tallygate/test/servers"
)

// runScript runs a bash script in directory, and returns its stdout.
func runScript(t *testing.T, directory, script string) string {
	t.Helper()
	cmd := exec.Command("bash", "-ec", script)
	cmd.Dir = directory
	return runCommand(t, cmd)
}

func TestTildeInPrefixExpandsToHomeDirectory(t *testing.T) {
	commands := runScript(t, servers.ResolveRepositoryPath(t, "."), "HOME=/home/me make -n install 'PREFIX=~/.local'")
	require.Contains(t, commands, "install bin/tallygate '/home/me/.local/bin'")
}

// This test is not parallel, because make overwrites the binary that the other tests run.
func TestDistAndInstall(t *testing.T) {
	dir := t.TempDir()
	// Without -trimpath, the build reuses the cached packages.
	servers.MustRun(t, servers.NewCommand(t, "make", "-C", servers.ResolveRepositoryPath(t, "."), "dist", "install",
		"VERSION=1.2.3", "DIST="+dir, "PLATFORMS=linux/"+runtime.GOARCH, "DIST_FLAGS=", "DESTDIR="+dir, "PREFIX=/installed"))
	require.Equal(t, 2, strings.Count(runScript(t, dir, "sha256sum -c SHA256SUMS"), ": OK"))
	runScript(t, dir, "mkdir archive && tar -xzf *.tar.gz -C archive --strip-components 1 && dpkg-deb -x *.deb debian")

	for binDirectory, shareDirectory := range map[string]string{
		"archive": "archive/share", "debian/usr/bin": "debian/usr/share", "installed/bin": "installed/share",
	} {
		path := "PATH=" + filepath.Join(dir, binDirectory) + ":$PATH\n"
		require.Contains(t, runScript(t, dir, path+"tallygate version"), "tallygate 1.2.3 (go")
		program, err := elf.Open(filepath.Join(dir, binDirectory, "tallygate"))
		require.NoError(t, err)
		require.Nil(t, program.Section(".interp"), "the binary must be statically linked")
		require.NoError(t, program.Close())
		require.Equal(t, "map match\n", runScript(t, dir, path+`set +e
			. /usr/share/bash-completion/bash_completion
			. `+shareDirectory+`/bash-completion/completions/tallygate
			COMP_LINE='tallygate run filter ma' COMP_WORDS=(tallygate run filter ma) COMP_CWORD=3
			COMP_POINT=${#COMP_LINE}
			__start_tallygate
			echo "${COMPREPLY[@]}"`))
	}
	licenses := runScript(t, dir, "cat archive/THIRD-PARTY-LICENSES")
	require.Contains(t, licenses, "==== github.com/cockroachdb/pebble/v2\n\nCopyright")

	debs, err := filepath.Glob(filepath.Join(dir, "*.deb"))
	require.NoError(t, err)
	runCommand(t, servers.NewCommand(t, "lintian", "--fail-on", "error,warning", debs[0]))
	// The unit's paths are rewritten to the unpacked package. An unknown key is only a warning, so the output of
	// systemd-analyze must be empty.
	unit, err := os.ReadFile(filepath.Join(dir, "debian/lib/systemd/system/tallygate.service"))
	require.NoError(t, err)
	rewrittenUnit := regexp.MustCompile(`/(usr|etc|var)/`).ReplaceAllString(string(unit), dir+"/debian$0")
	unitPath := servers.WriteFile(t, "tallygate.service", rewrittenUnit)
	result := servers.RunCommand(t, servers.NewCommand(t, "systemd-analyze", "verify", unitPath))
	require.Equal(t, servers.Result{}, result)
	startCommand := regexp.MustCompile(`(?m)^ExecStart=(.*)`).FindStringSubmatch(rewrittenUnit)[1]
	cmd := exec.Command("sh", "-c", "exec "+startCommand)
	cmd.Env = []string{"SHOP_URL=" + mysql.GetURL(), "TALLYGATE_ARGS=--listen " + servers.ReserveAddress(t)}
	service := servers.StartProcess(t, "the unit's command", cmd)
	service.WaitForLog(t, "following the published topology")
	require.Zero(t, service.Stop(t))
}

// Type-checking is much faster than cross-compiling.
func TestSourceTypeChecksOnEveryPlatform(t *testing.T) {
	platforms := regexp.MustCompile(`(?m)^PLATFORMS = (.*)`).FindStringSubmatch(readRepositoryFile(t, "Makefile"))[1]
	for platform := range strings.FieldsSeq(platforms) {
		system, arch, _ := strings.Cut(platform, "/")
		if system == runtime.GOOS && arch == runtime.GOARCH {
			continue
		}
		loaded, err := packages.Load(&packages.Config{
			Mode: packages.NeedName | packages.NeedImports | packages.NeedDeps |
				packages.NeedSyntax | packages.NeedTypes | packages.NeedTypesSizes,
			Env: append(os.Environ(), "GOOS="+system, "GOARCH="+arch, "CGO_ENABLED=0"),
		}, "tallygate")
		require.NoError(t, err)
		require.True(t, loaded[0].Types.Complete())
		for p := range packages.Postorder(loaded) {
			require.Empty(t, p.Errors, platform)
		}
	}
}

func TestScriptsPassShellCheck(t *testing.T) {
	t.Parallel()
	shellcheck := filepath.Join(servers.FetchCondaPackages(t, "shellcheck-0.11", "shellcheck=0.11"), "shellcheck")
	const scripts = ".ci/run deploy/dist.sh deploy/debian/post* deploy/debian/pre*"
	require.Empty(t, runScript(t, servers.ResolveRepositoryPath(t, "."), shellcheck+" "+scripts))
}
