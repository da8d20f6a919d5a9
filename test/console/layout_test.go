//go:build real

package console_test

import (
	"testing"

	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/require"
)

func TestLanguageThemeShortcutsAndNarrowViewport(t *testing.T) {
	t.Parallel()
	env, tab := newEnvironment(t, ""), openTab(t)
	process := env.startServer("console")
	tab.openURL(env.baseURL + "/no/such/page")
	tab.waitForText("main", "There is no such page")

	tab.resizeViewport(390, 800)
	require.False(t, evaluate[bool](tab, `document.querySelector("nav").checkVisibility()`))
	tab.clickElement(".menu-button", "")
	tab.clickElement("nav a", "Breakers")
	tab.waitForText("main", "No rule has a breaker")

	const backgroundScript = `getComputedStyle(document.body).backgroundColor`
	lightBackground := evaluate[string](tab, backgroundScript)
	tab.clickElement("#theme", "")
	tab.clickElement("#language", "中文")
	tab.waitForText("main", "没有规则配置熔断器")
	require.NotEqual(t, lightBackground, evaluate[string](tab, backgroundScript), "the theme must persist across a reload")

	tab.sendKeys("/")
	tab.waitUntil(`document.activeElement.type === "search"`)
	tab.replaceText("[type=search]", "A-1"+kb.Enter)
	tab.waitUntil(`location.pathname + location.search === "/trace?key=A-1"`)

	tab.openURL(env.baseURL + "/breakers")
	process.Kill()
	tab.clickElement(".menu-button", "")
	tab.clickElement("nav a", "熔断器")
	tab.waitForText("[role=alert]", "控制台没有响应")
}
