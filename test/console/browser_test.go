//go:build real

package console_test

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

// startBrowser starts headless Chromium: the executable in $CHROMIUM, or else chromium on PATH.
func startBrowser(t servers.T) context.Context {
	executablePath, err := exec.LookPath(cmp.Or(os.Getenv("CHROMIUM"), "chromium"))
	require.NoError(t, err, "these tests need Chromium: install it, or give its path in CHROMIUM")
	options := append(slices.Clone(chromedp.DefaultExecAllocatorOptions[:]),
		chromedp.ExecPath(executablePath), chromedp.DisableGPU, chromedp.WSURLReadTimeout(servers.DefaultTimeout),
		chromedp.Flag("no-sandbox", os.Geteuid() == 0), chromedp.Flag("disable-quic", true),
		chromedp.Flag("disable-component-update", true), chromedp.Flag("accept-lang", "en-US"),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"))
	allocator, cancelAllocator := chromedp.NewExecAllocator(context.Background(), options...)
	t.Cleanup(cancelAllocator)
	ctx, closeBrowser := chromedp.NewContext(allocator)
	t.Cleanup(closeBrowser)
	require.NoError(t, chromedp.Do(ctx), "starting %s", executablePath)
	return ctx
}

// browserTab is a tab with isolated cookies and storage. An uncaught exception or a content security policy
// violation in it fails the test.
type browserTab struct {
	t   *testing.T
	ctx context.Context
}

func openTab(t *testing.T) *browserTab {
	ctx, closeTab := chromedp.NewContext(browserContext, chromedp.WithNewBrowserContext())
	tab, messages, done := &browserTab{t, ctx}, chromedp.Console(ctx), make(chan struct{})
	go func() {
		defer close(done)
		for message, err := range messages {
			if err == nil && message.Source != "network" &&
				(message.Type == chromedp.ConsoleException || message.Type == "error") {
				t.Errorf("%s:%d: %s", message.URL, message.Line+1, message.Text)
			}
		}
	}()
	t.Cleanup(func() {
		if t.Failed() {
			pageText, _ := tryEvaluate[string](tab, `location.href + "\n" + document.body.innerText`)
			t.Logf("page URL and text: %.4000s", pageText)
		}
		closeTab()
		<-done
	})
	tab.resizeViewport(1360, 860)
	return tab
}

func (tab *browserTab) runActions(steps ...chromedp.Action[chromedp.Void]) {
	tab.t.Helper()
	ctx, cancel := context.WithTimeout(tab.ctx, servers.DefaultTimeout)
	defer cancel()
	require.NoError(tab.t, chromedp.Do(ctx, steps...))
}

// formatScript replaces each %s in format with the JSON encoding of the next argument.
func formatScript(format string, args ...any) string {
	for _, arg := range args {
		text, _ := json.Marshal(arg)
		before, after, _ := strings.Cut(format, "%s")
		format = before + strings.ReplaceAll(string(text), "%", `\u0025`) + after
	}
	return format
}

func tryEvaluate[T any](tab *browserTab, expression string) (T, error) {
	ctx, cancel := context.WithTimeout(tab.ctx, servers.DefaultTimeout)
	defer cancel()
	return chromedp.Run(ctx, chromedp.Evaluate[T](expression, chromedp.EvalAwaitPromise))
}

// evaluate returns the value of a JavaScript expression, which formatScript expands with args.
func evaluate[T any](tab *browserTab, expression string, args ...any) T {
	tab.t.Helper()
	value, err := tryEvaluate[T](tab, formatScript(expression, args...))
	require.NoError(tab.t, err, expression)
	return value
}

// waitUntil waits until no element is aria-busy and a JavaScript expression is truthy.
func (tab *browserTab) waitUntil(expression string, args ...any) {
	tab.t.Helper()
	expression = formatScript(expression, args...)
	servers.WaitUntil(tab.t, expression, func() bool {
		done, err := tryEvaluate[bool](tab, `Boolean(document.querySelector("main[aria-busy]") &&
			!document.querySelector("[aria-busy=true]") && (`+expression+`))`)
		return err == nil && done || tab.t.Failed() // Evaluation fails during a navigation.
	})
}

func (tab *browserTab) openURL(url string) {
	tab.t.Helper()
	tab.runActions(chromedp.Navigate(url))
	tab.waitUntil("true")
}

// buildElementQuery returns a JavaScript expression for the first visible, enabled element that matches selector
// and contains text. If a dialog is open, only that is searched.
func buildElementQuery(selector, text string) string {
	return formatScript(`[...(document.querySelector("dialog[open]") ?? document).querySelectorAll(%s)]
		.find(element => element.checkVisibility() && !element.disabled && element.textContent.includes(%s))`,
		selector, text)
}

// listTexts returns the text of each element that matches selector.
func (tab *browserTab) listTexts(selector string) []string {
	tab.t.Helper()
	return evaluate[[]string](tab, `[...document.querySelectorAll(%s)].map(element => element.textContent)`, selector)
}

// waitForText waits, for each of texts, until an element that matches selector contains it.
func (tab *browserTab) waitForText(selector string, texts ...string) {
	tab.t.Helper()
	for _, text := range texts {
		tab.waitUntil(buildElementQuery(selector, text))
	}
}

// clickElement sends a mouse click, so it misses an element that another one overlaps.
func (tab *browserTab) clickElement(selector, text string) {
	tab.t.Helper()
	tab.waitForText(selector, text)
	tab.clickWithoutWaiting(selector, text)
}

// clickWithoutWaiting is clickElement without the wait for an idle page.
func (tab *browserTab) clickWithoutWaiting(selector, text string) {
	tab.t.Helper()
	center := evaluate[[2]float64](tab, `(element => {
		element.scrollIntoView({block: "center"});
		const box = element.getClientRects()[0];
		return [box.x + box.width / 2, box.y + box.height / 2];
	})(`+buildElementQuery(selector, text)+`)`)
	tab.runActions(chromedp.MouseClickXY(center[0], center[1]))
}

// replaceText selects the text of the field that matches selector, and types text over it.
func (tab *browserTab) replaceText(selector, text string) {
	tab.t.Helper()
	tab.waitForText(selector, "")
	evaluate[bool](tab, `(element => (element.focus(), element.select(), true))(`+buildElementQuery(selector, "")+`)`)
	tab.sendKeys(text)
}

// sendKeys sends key events to the focused element.
func (tab *browserTab) sendKeys(keys string) {
	tab.t.Helper()
	tab.runActions(chromedp.KeyEvent(keys))
}

// selectOption sets the value of the select element that matches selector.
func (tab *browserTab) selectOption(selector, value string) {
	tab.t.Helper()
	tab.waitForText(selector, "")
	require.Equal(tab.t, value, evaluate[string](tab, `(element => {
		element.value = %s;
		["input", "change"].forEach(name => element.dispatchEvent(new Event(name, {bubbles: true})));
		return element.value;
	})(`+buildElementQuery(selector, "")+`)`, value))
}

func (tab *browserTab) resizeViewport(width, height int64) {
	tab.t.Helper()
	tab.runActions(chromedp.EmulateViewport(width, height))
}

// saveScreenshot writes a full-page screenshot to $SCREENSHOTS/name.png, if that variable is set.
func (tab *browserTab) saveScreenshot(name string) {
	tab.t.Helper()
	if directory := os.Getenv("SCREENSHOTS"); directory != "" {
		image, err := chromedp.Run(tab.ctx, chromedp.FullScreenshot(100))
		require.NoError(tab.t, err)
		require.NoError(tab.t, os.WriteFile(filepath.Join(directory, fmt.Sprint(name, ".png")), image, 0o600))
	}
}
