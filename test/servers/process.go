package servers

import (
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/stretchr/testify/require"
)

// logTailLineCount is the number of lines of a process's log that a failed test prints.
const logTailLineCount = 60

// Process is a child process whose output is written to a log file.
type Process struct {
	name    string
	cmd     *exec.Cmd
	logPath string
	exited  chan struct{}
}

// StartProcess starts cmd and kills it when t ends. The tail of its log is printed if t has failed. If cmd.Stdout is set,
// the log contains only stderr.
func StartProcess(t T, name string, cmd *exec.Cmd) *Process {
	t.Helper()
	p := &Process{name: name, cmd: cmd, logPath: filepath.Join(t.TempDir(), "log"), exited: make(chan struct{})}
	logFile, err := os.Create(p.logPath)
	require.NoError(t, err)
	defer logFile.Close()
	cmd.Stderr = logFile
	if cmd.Stdout == nil {
		cmd.Stdout = logFile
	}
	require.NoError(t, cmd.Start(), "starting %s", name)
	t.Cleanup(func() {
		p.Kill()
		if t.Failed() {
			lines := strings.Split(p.ReadLog(), "\n")
			tail := lines[max(0, len(lines)-logTailLineCount):]
			t.Logf("--- end of the log of %s\n%s", name, strings.Join(tail, "\n"))
		}
	})
	stopWatchdog, err := startWatchdog(p.PID())
	go func() {
		_ = cmd.Wait() // Process.Wait reports the exit code.
		stopWatchdog()
		close(p.exited)
	}()
	require.NoError(t, err)
	return p
}

// startWatchdog kills pid if this process exits without running its cleanups: on a panic, a test timeout or SIGKILL.
// The watchdog is a shell that blocks on a pipe which only this process holds open. It has its own process group, so
// that it does not receive signals sent to this one's.
func startWatchdog(pid int) (stopWatchdog func(), err error) {
	watchdog := exec.Command("sh", "-c", `read -r _; kill -9 "$0"`, strconv.Itoa(pid))
	watchdog.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if _, err = watchdog.StdinPipe(); err == nil {
		err = watchdog.Start()
	}
	if err != nil {
		return func() {}, err
	}
	return func() {
		_ = watchdog.Process.Kill()
		_ = watchdog.Wait()
	}, nil
}

// PID returns the process id.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// ReadLog returns the current content of the log file.
func (p *Process) ReadLog() string {
	text, err := os.ReadFile(p.logPath)
	if err != nil {
		return err.Error()
	}
	return string(text)
}

// IsRunning reports whether the process has not exited.
func (p *Process) IsRunning() bool {
	select {
	case <-p.exited:
		return false
	default:
		return true
	}
}

// WaitUntil is like the function WaitUntil, but fails immediately if the process exits while condition is false.
func (p *Process) WaitUntil(t T, description string, condition func() bool) {
	t.Helper()
	WaitUntil(t, description, func() bool {
		// Read before condition, which the process may satisfy just before it exits.
		running := p.IsRunning()
		if condition() {
			return true
		}
		require.True(t, running, "%s exited during the wait for %s", p.name, description)
		return false
	})
}

// WaitForLog waits until the log contains text.
func (p *Process) WaitForLog(t T, text string) {
	t.Helper()
	p.WaitUntil(t, p.name+" to log "+strconv.Quote(text), func() bool { return strings.Contains(p.ReadLog(), text) })
}

// WaitForPort waits until address accepts connections.
func (p *Process) WaitForPort(t T, address string) {
	t.Helper()
	p.WaitUntil(t, p.name+" to listen on "+address, func() bool { return isListening(address) })
}

// Wait waits for the process to exit and returns its exit code, or -1 if a signal terminated it.
func (p *Process) Wait(t T) int {
	t.Helper()
	WaitUntil(t, p.name+" to exit", func() bool { return !p.IsRunning() })
	return p.cmd.ProcessState.ExitCode()
}

// Signal sends a signal to a process that must still be running.
func (p *Process) Signal(t T, signal os.Signal) {
	t.Helper()
	require.NoError(t, p.cmd.Process.Signal(signal), "signalling %s", p.name)
}

// Stop sends SIGTERM, waits for the process to exit and returns its exit code.
func (p *Process) Stop(t T) int {
	t.Helper()
	p.Signal(t, syscall.SIGTERM)
	return p.Wait(t)
}

// Suspend suspends the process with SIGSTOP.
func (p *Process) Suspend(t T) { p.Signal(t, syscall.SIGSTOP) }

// Resume resumes a suspended process with SIGCONT.
func (p *Process) Resume(t T) { p.Signal(t, syscall.SIGCONT) }

// Kill sends SIGKILL and waits for the process to exit.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill() // It may have exited already.
	<-p.exited
}

// Restart kills the process if it is running, and returns a new one with the same command line and an empty log.
// The new process is killed when owner ends.
func (p *Process) Restart(owner T) *Process {
	owner.Helper()
	p.Kill()
	cmd := exec.Command(p.cmd.Path, p.cmd.Args[1:]...)
	cmd.Dir, cmd.Env = p.cmd.Dir, p.cmd.Env
	return StartProcess(owner, p.name, cmd)
}
